"""Restarts Python with environment variables that only take effect at a start.

Python reads its hash seed as it starts, and NumPy and PyTorch read the variables of `portable` as
they are imported. The restart runs the script's first lines again, so it happens only if that is
safe.
"""

import os
import sys
import threading
import traceback
from pathlib import Path

from distinit import _core
from distinit._errors import is_interactive

_RUNNERS = ("unittest", "pdb", "cProfile", "profile")

# Messages quote this when a variable was needed and Python was not restarted.
reason_not_restarted = "distinit had started already"


def restart_if_safe(variables: dict[bytes, bytes]) -> None:
    """Replaces this process by the same command line, with `variables` added.

    It returns if there are no variables, or if a restart is not safe.
    """
    global reason_not_restarted
    if not variables:
        return
    if reason := _reason_not_to_restart():
        reason_not_restarted = reason
        return
    emulator = _core.emulator_command()
    words = [*emulator, sys.executable, *sys.orig_argv[1:]] if emulator else sys.orig_argv
    # Buffered output is dropped on purpose, since the new interpreter prints it again.
    try:
        os.execve(words[0] if emulator else sys.executable, words, first_environment() | variables)
    except OSError as error:
        reason_not_restarted = f"that failed ({error})"


def first_environment() -> dict[bytes, bytes]:
    """The environment as Python found it, without what the script has set since then."""
    try:
        block = Path("/proc/self/environ").read_bytes()
    except OSError:
        block = b""
    # As it parses GLIBC_TUNABLES, an older glibc overwrites the colons of that value with NULs.
    entries = block.replace(b"\0glibc.", b":glibc.").split(b"\0")
    pairs = (entry.partition(b"=") for entry in entries)
    # A program that sets its process title wipes that file.
    return {name: value for name, equals, value in pairs if name and equals} or dict(os.environb)


def _reason_not_to_restart() -> str | None:
    """Why starting again could lose or repeat something that matters."""
    multiprocessing = sys.modules.get("multiprocessing")
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    reasons = {
        "MPI was running already": _core.has_mpi_started(),
        "torch.distributed was running already": _has_process_group(),
        "it is interactive": is_interactive(),
        "it runs under a test runner, debugger or profiler": _is_under_a_runner(),
        "other threads run": threads != [threading.current_thread()],
        "it has child processes or is one": _has_children()
        or (multiprocessing and multiprocessing.parent_process()),
        "it has changed folder, or PWD names another, or its script cannot be read again": (
            not _can_find_script_again()
        ),
        "the script may have read its standard input": _mentions_standard_input(),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _has_process_group() -> bool:
    """Under torchrun only some ranks may restart, and the others hold no second rendezvous."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return _core.has_torch_launcher() and is_initialized is not None and is_initialized()


def _main_module_name() -> str:
    """NAME if Python was started as `python -m NAME`, and else an empty string."""
    return getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")


def _is_under_a_runner() -> bool:
    runner = _main_module_name().partition(".")[0]
    return runner in _RUNNERS or _is_pytest_running() or sys.gettrace() is not None


def _is_pytest_running() -> bool:
    """A script may only import pytest. A running pytest sets a variable and an import hook."""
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
    """Compares the working folder with `PWD`, if the shell or launcher has set that."""
    first = first_environment().get(b"PWD")
    return first is not None and Path(os.fsdecode(first)).resolve() != Path.cwd()


def _mentions_standard_input() -> bool:
    """Whether the running code names standard input, whose data a restart could lose.

    A pipe does not tell whether it has been read, so this has to look at the code. A false alarm
    only prevents the restart.
    """
    frames = traceback.walk_stack(sys._getframe(1))
    names = (name for frame, _ in frames for name in frame.f_code.co_names)
    return not {"stdin", "input", "fileinput"}.isdisjoint(names)
