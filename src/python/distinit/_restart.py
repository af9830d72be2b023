"""Starts the script again, with variables that are read only as Python or a library starts."""

import os
import sys
import threading
from pathlib import Path

from distinit import _core
from distinit._errors import is_interactive

_RUNNERS = ("unittest", "pdb", "cProfile", "profile")

reason_not_restarted = "distinit had started already"


def restart_if_safe(variables: dict[bytes, bytes]) -> None:
    """Runs the command line again in this process. Returns if it may not, or need not."""
    global reason_not_restarted
    if not variables:
        return
    if reason := _reason_not_to_restart():
        reason_not_restarted = reason
        return
    emulator = _core.emulator_command()
    words = [*emulator, sys.executable, *sys.orig_argv[1:]] if emulator else sys.orig_argv
    # No flush: the new interpreter prints it all again.
    try:
        os.execve(words[0] if emulator else sys.executable, words, first_environment() | variables)
    except OSError as error:
        reason_not_restarted = f"that failed ({error})"


def first_environment() -> dict[bytes, bytes]:
    """As Python found it. Scripts often set the variable themselves, which does nothing."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        entries = []
    pairs = (entry.partition(b"=") for entry in entries)
    # A program that sets its process title wipes that file.
    return {name: value for name, equals, value in pairs if name and equals} or dict(os.environb)


def _reason_not_to_restart() -> str | None:
    """Why starting again could lose or repeat something that matters."""
    multiprocessing = sys.modules.get("multiprocessing")
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    reasons = {
        "MPI was running already": _core.has_mpi_started(),
        "it is interactive": is_interactive(),
        "it runs under a test runner, debugger or profiler": _is_under_a_runner(),
        "other threads run": threads != [threading.current_thread()],
        "it has child processes or is one": _has_children()
        or (multiprocessing and multiprocessing.parent_process()),
        "it has changed folder or its script cannot be read again": not _can_find_script_again(),
        "the script may have read its standard input": _mentions_standard_input(),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _main_module_name() -> str:
    """Of `python -m NAME`, else empty."""
    return getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")


def _is_under_a_runner() -> bool:
    runner = _main_module_name().partition(".")[0]
    return runner in _RUNNERS or _is_pytest_running() or sys.gettrace() is not None


def _is_pytest_running() -> bool:
    """Importing it is not enough. As it starts, it sets a variable and hooks all imports."""
    variable = b"PYTEST_VERSION"
    has_set_variable = variable in os.environb and variable not in first_environment()
    hooks = (type(finder).__module__ for finder in sys.meta_path)
    return has_set_variable or any(name.startswith("_pytest.") for name in hooks)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _can_find_script_again() -> bool:
    if not sys.executable or len(sys.orig_argv) < 2:
        return False
    here = Path.cwd()
    if _main_module_name():
        return str(here) in sys.path
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    if file is None:
        return "-c" in sys.orig_argv and not _has_left_first_folder()
    if file in sys.orig_argv and _has_left_first_folder():
        return False
    script = Path(file)
    # After a change of folder, a relative path in the command line no longer leads to the script.
    return script.is_file() and any(here / word == script for word in sys.orig_argv[1:])


def _has_left_first_folder() -> bool:
    """As far as the shell or launcher has said where Python started."""
    first = first_environment().get(b"PWD")
    return first is not None and Path(os.fsdecode(first)).resolve() != Path.cwd()


def _mentions_standard_input() -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if {"stdin", "input", "fileinput"}.intersection(frame.f_code.co_names):
            return True
    return False
