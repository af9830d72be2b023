"""An operation in flight."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar, final

from distinit._errors import Error

_Result = TypeVar("_Result", covariant=True)


class _Waitable(Protocol):
    def test(self) -> bool: ...
    def wait(self) -> object: ...


@final
class Work(Generic[_Result]):
    """What an `_async` call returns. Leave its arrays alone until it has finished.

    It keeps them alive. If it is dropped, the operation goes on, and any error is logged.
    """

    _result: _Result

    def __init__(self, work: _Waitable, conclude: Callable[[], _Result]) -> None:
        """Not part of the public API. `conclude` runs once, after `work` has succeeded."""
        self._pending: tuple[_Waitable, Callable[[], _Result]] | None = work, conclude
        self._lock = threading.RLock()

    def test(self) -> bool:
        """Whether it has finished. Does not block, and raises as `wait` does."""
        if pending := self._pending:
            if not pending[0].test():
                return False
            self._conclude()
        return True

    def wait(self) -> _Result:
        """Returns the result, or the array that was written in place, once it has finished.

        Raises what the blocking call would have, each time.
        """
        if pending := self._pending:
            pending[0].wait()
            self._conclude()
        return self._result

    def _conclude(self) -> None:
        with self._lock:
            if self._pending:
                self._result = self._pending[1]()
                self._pending = None


def after(works: Sequence[Work[Any]], conclude: Callable[..., _Result]) -> Work[_Result]:
    """Finishes when all of `works` have, and gives their results to `conclude`."""
    return Work(_All(works), lambda: conclude(*(work.wait() for work in works)))


class _All:
    """It leaves an error to `after`, so that all have ended, and use their arrays no more."""

    def __init__(self, works: Sequence[Work[Any]]) -> None:
        self._works = works

    def test(self) -> bool:
        for work in self._works:
            with contextlib.suppress(Error):
                if not work.test():
                    return False
        return True

    def wait(self) -> None:
        for work in self._works:
            with contextlib.suppress(Error):
                work.wait()
