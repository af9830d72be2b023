"""Makes an error that one rank meets before a collective an error on all ranks of the group.

The failing rank joins the collective with its error in place of data. Otherwise the other ranks
would match their call with this rank's next one.
"""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from distinit import _core
from distinit._core import ErrorKind, Group, Mode
from distinit._errors import Error, bad_input, printable
from distinit._work import Work

_Result = TypeVar("_Result")

# These become the same `Error` on all ranks. Any other exception is shared too, but this rank
# raises the original, since it may come from a signal handler whose type the program catches.
_ARGUMENT_ERRORS = (Error, TypeError, ValueError, OverflowError, AttributeError, pickle.PickleError)


def require_group(group: object) -> None:
    if group is None:
        raise bad_input(
            "the group cannot be None, which split() returns on a rank that joins none; make the"
            " call only on the group's members"
        )
    if not isinstance(group, Group):
        raise bad_input(
            f"the group cannot be this {type(group).__name__}; pass the result of init() or a Group"
        )


@contextlib.contextmanager
def errors_shared(group: Group) -> Iterator[None]:
    """Wraps a blocking collective and the code that prepares it, and shares their errors."""
    require_group(group)
    try:
        yield
    except Exception as error:
        if _must_be_shared(error):
            try:
                _core.fail_collective(group, *_failure_of(error))
            except Error:
                if isinstance(error, _ARGUMENT_ERRORS):
                    raise
        raise


def run_blocking(group: Group, start: Callable[[Mode], Work[_Result]]) -> _Result:
    """Runs the collective that `start` begins, and returns its result."""
    with errors_shared(group):
        work = start(Mode.blocking)
    # Copying the result comes after the collective, so its errors are this rank's alone.
    return work.wait()


def run_async(group: Group, start: Callable[[Mode], Work[_Result]]) -> Work[_Result]:
    """Begins a collective without blocking. A bad argument makes every rank's `Work` raise."""
    require_group(group)
    try:
        return start(Mode.asynchronous)
    except Exception as error:
        if not _must_be_shared(error):
            raise
        failing = _core.fail_collective_async(group, *_failure_of(error))
        if not isinstance(error, _ARGUMENT_ERRORS):
            raise
    return Work(failing, _no_result)


def _must_be_shared(error: Exception) -> bool:
    return not isinstance(error, Error) or (error._is_reporter is None and not error._is_refusal)


def _failure_of(error: Exception) -> tuple[str, ErrorKind]:
    if isinstance(error, Error):
        return printable(str(error)) or "an error", error.kind
    return printable("".join(traceback.format_exception_only(error)).rstrip()), ErrorKind.input


def _no_result() -> NoReturn:
    raise AssertionError("a collective with a bad argument has succeeded")
