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
# By thread, the warnings that wait for the end of `warnings_deferred`.
_deferred: dict[int, list[str]] = {}


def start() -> None:
    # The option log_level has filtered the messages already.
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.DEBUG)
    _core.route_log(to_python=True)
    # The job ends after the interpreter, and may log more messages.
    atexit.register(_core.route_log, to_python=False)


def deliver(level: int, message: str) -> None:
    """The library calls this for each message, from any thread."""
    if _logger.hasHandlers() or level != logging.WARNING:
        write(level, message)
    if level != logging.WARNING:
        return
    deferred = _deferred.get(threading.get_ident())
    if deferred is None:
        _warn(message)
    else:
        deferred.append(message)


def write(level: int, message: str) -> None:
    """Writes to the logger, or to stderr if that has no handler. No warning filter applies."""
    if _logger.hasHandlers():
        _logger.log(level, "%s", message)
    else:
        tag = {logging.WARNING: "warning: ", logging.ERROR: "error: "}.get(level, "")
        sys.stderr.write(f"distinit: {tag}{message}\n")


@contextlib.contextmanager
def warnings_deferred() -> Iterator[None]:
    """Holds this thread's warnings back until the block ends.

    A filter may turn a warning into an exception, which must not interrupt the library's C++.
    """
    thread = threading.get_ident()
    if thread in _deferred:
        yield
        return
    _deferred[thread] = []
    try:
        yield
    finally:
        for message in _deferred.pop(thread):
            _warn(message)


def warn(message: str) -> None:
    """A warning of the Python layer, which obeys log_level like the library's own."""
    with warnings_deferred():
        _core.warn(message)


def _warn(message: str) -> None:
    warnings.warn(message, DistinitWarning, stacklevel=_caller.stack_level())
