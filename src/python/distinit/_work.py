"""An operation in flight."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar, final

from distinit import _core

_Result = TypeVar("_Result", covariant=True)


@final
class Work(Generic[_Result]):
    """What an `_async` call returns. Leave its arrays alone until it has finished.

    It keeps them alive. If it is dropped, the operation goes on, and any error is logged.
    """

    _result: _Result

    def __init__(self, work: _core.Work, conclude: Callable[[], _Result]) -> None:
        """Not part of the public API. `conclude` runs once, after `work` has succeeded."""
        self._pending: tuple[_core.Work, Callable[[], _Result]] | None = work, conclude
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
