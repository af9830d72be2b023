"""What distinit raises, and what becomes of an exception that nobody catches."""

import contextlib
import sys
import traceback
from types import TracebackType

from distinit import _core
from distinit._core import ErrorKind


class Error(RuntimeError):
    """What distinit's calls raise. A collective call raises the same one on every rank."""

    kind: ErrorKind
    # None if this rank alone raises the error. Otherwise, whether this rank is the one to print it.
    _is_reporter: bool | None = None
    # Whether the call came from the wrong thread, process or signal handler. No other rank waits
    # for such a call, so the error is not sent to them.
    _is_refusal = False

    def __init__(self, message: str, kind: ErrorKind = ErrorKind.system) -> None:
        super().__init__(message)
        self.kind = kind


class DistinitWarning(RuntimeWarning):
    """The category of distinit's warnings."""


def bad_input(message: str) -> Error:
    """An error for the user's mistake, whose message starts with this rank's name."""
    return Error(_core.with_own_name(message), ErrorKind.input)


def printable(text: str) -> str:
    """Escapes what UTF-8 cannot hold, such as the bytes of an odd file name."""
    return text.encode(errors="backslashreplace").decode()


def is_interactive() -> bool:
    return bool(sys.flags.inspect) or hasattr(sys, "ps1") or "ipykernel" in sys.modules


class FailureReporter:
    """The job's `sys.excepthook`, which ends all ranks when one has an uncaught exception.

    It hands the traceback to the library, which prints one message for all ranks that have failed
    in the same way. A process that has no other ranks to tell (`is_alone`), or is interactive,
    keeps Python's usual behaviour.
    """

    def __init__(self) -> None:
        self._previous_hook = sys.excepthook
        self.is_alone = False

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if self.is_alone or is_interactive():
            self._previous_hook(kind, error, trace)
            return

        ours = error if isinstance(error, Error) else Error("")
        if ours._is_reporter is not None:
            message = str(error)
        elif self._previous_hook is sys.__excepthook__:
            message = "".join(traceback.format_exception(error))
        else:
            self._previous_hook(kind, error, trace)
            message = "".join(traceback.format_exception_only(error))

        # The launcher may end this rank as soon as the others know.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        _core.route_log(to_python=False)
        status = _core.report_failure(printable(message.rstrip()), ours.kind, ours._is_reporter)
        # After an uncaught exception, Python exits with status 1 by itself.
        if status != 1:
            sys.exit(status)
