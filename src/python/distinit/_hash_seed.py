"""Python orders sets of strings by a seed that it draws or reads only when it starts."""

import os
import sys
import threading
from pathlib import Path

from distinit import _core, _log
from distinit._collectives import broadcast_object
from distinit._core import Context
from distinit._errors import is_interactive

_VARIABLE = b"PYTHONHASHSEED"
_RUNNERS = ("unittest", "pdb", "cProfile", "profile")

_reason_not_restarted: str | None = None


def restart_if_safe() -> None:
    """Runs the command line again in this process, with a fixed seed. Returns if it may not."""
    global _reason_not_restarted
    if not _is_random():
        return
    _reason_not_restarted = _reason_not_to_restart()
    if _reason_not_restarted is not None:
        return
    # No flush: the new interpreter prints it all again. The master seed is not known yet.
    try:
        os.execve(sys.executable, sys.orig_argv, {**_first_environment(), _VARIABLE: b"0"})
    except OSError as error:
        _reason_not_restarted = f"that failed ({error})"


def warn_if_random(dist: Context) -> None:
    """Collective. Rank 0 warns for all if it can, but it may be the only one that restarted."""
    is_random = _is_random()
    rank_zero_warns = broadcast_object(dist, is_random, name="distinit.init")
    if not is_random or (rank_zero_warns and dist.rank != 0):
        return
    _log.warn(
        "PYTHONHASHSEED was not set when Python started, so sets of strings differ in order between"
        " runs and ranks. Python was not restarted, because"
        f" {_reason_not_restarted or 'MPI is running'}. Set PYTHONHASHSEED=0, or start with:"
        " distinit exec --mpi-program -- python ..."
    )


def _first_environment() -> dict[bytes, bytes]:
    """As Python found it. Scripts often set the variable themselves, which does nothing."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        entries = []
    pairs = (entry.partition(b"=") for entry in entries)
    # A program that sets its process title wipes that file.
    return {name: value for name, equals, value in pairs if name and equals} or dict(os.environb)


def _is_random() -> bool:
    if not sys.flags.hash_randomization:
        return False
    seed = b"" if sys.flags.ignore_environment else _first_environment().get(_VARIABLE, b"")
    return not seed.strip().isdigit()


def _reason_not_to_restart() -> str | None:
    """Why starting again could lose or repeat something that matters."""
    multiprocessing = sys.modules.get("multiprocessing")
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    reasons = {
        "-E and -I ignore the variable": sys.flags.ignore_environment,
        "it was set to 'random'": _first_environment().get(_VARIABLE),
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
    return runner in _RUNNERS or "_pytest" in sys.modules or sys.gettrace() is not None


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
    first = _first_environment().get(b"PWD")
    return first is not None and Path(os.fsdecode(first)).resolve() != Path.cwd()


def _mentions_standard_input() -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if {"stdin", "input", "fileinput"}.intersection(frame.f_code.co_names):
            return True
    return False
