"""Sends the library's messages to `logging`, and its warnings to `warnings` as well."""

import atexit
import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator

from distinit import _caller, _core
from distinit._errors import DistinitWarning

_logger = logging.getLogger("distinit")
_held: dict[int, list[str]] = {}


def start() -> None:
    # The option log_level has filtered the messages already.
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.DEBUG)
    _core.route_log(True)
    # The job ends after the interpreter, and may have more to say.
    atexit.register(_core.route_log, False)


def deliver(level: int, message: str) -> None:
    """The library calls this for each message, from any thread."""
    if _logger.hasHandlers():
        _logger.log(level, "%s", message)
    elif level != logging.WARNING:
        sys.stderr.write(f"distinit: {'error: ' if level > logging.WARNING else ''}{message}\n")
    if level != logging.WARNING:
        return
    held = _held.get(threading.get_ident())
    if held is None:
        _warn(message)
    else:
        held.append(message)


@contextlib.contextmanager
def warnings_held() -> Iterator[None]:
    """Issues this thread's warnings at the end, where a filter can make them exceptions."""
    thread = threading.get_ident()
    if thread in _held:
        yield
        return
    _held[thread] = []
    try:
        yield
    finally:
        for message in _held.pop(thread):
            _warn(message)


def warn(message: str) -> None:
    """A warning of the Python layer, which obeys log_level like the library's own."""
    with warnings_held():
        _core.warn(message)


def _warn(message: str) -> None:
    warnings.warn(message, DistinitWarning, stacklevel=_caller.stack_level())
