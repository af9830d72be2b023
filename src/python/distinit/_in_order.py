"""Concludes a group's operations in the order in which they were started.

An operation of the back end or of Horovod concludes in Python, as with a division or a copy.
Scripts assume that an earlier operation is complete once they have waited for a later one. So
waiting for one operation first concludes all earlier ones.
"""

import collections
import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from distinit import _core
from distinit._errors import Error
from distinit._work import Work

_Result = TypeVar("_Result")


class InOrder:
    """The operations of one group that may not have been concluded, oldest first."""

    def __init__(self) -> None:
        self._open: collections.deque[OrderedWork[Any]] = collections.deque()
        self._lock = threading.RLock()

    def add(
        self, work: Work[_Result], as_caller: Callable[[], AbstractContextManager[None]]
    ) -> "OrderedWork[_Result]":
        """`as_caller` gives any thread the CUDA stream and mode with which `work` was started."""
        ordered = OrderedWork(self, work, as_caller)
        self._open.append(ordered)
        return ordered

    def order_on_streams_up_to(self, last: "OrderedWork[Any]") -> None:
        """Lets `last` and the earlier ones finish once their work is queued on the GPU."""
        with self._lock:
            for ordered in list(self._open) if last.is_open else ():
                ordered.work._order_on_stream()
                if ordered is last:
                    break

    def close_up_to(self, last: "OrderedWork[Any]") -> None:
        """Concludes `last` and the earlier ones. They have finished, so this does not block."""
        with self._lock:
            while last.is_open:
                oldest = self._open.popleft()
                oldest.is_open = False
                try:
                    oldest.conclude()
                except Error as error:
                    if oldest is not last:
                        _core.alert(f"an operation that nobody has waited for has failed: {error}")


@dataclass(eq=False)
class OrderedWork(Generic[_Result]):
    """A `Work` that concludes the group's earlier operations when it has finished."""

    order: InOrder
    work: Work[_Result]
    as_caller: Callable[[], AbstractContextManager[None]]
    is_open: bool = True

    def has_ended(self) -> bool:
        """An error counts as an end too. Only `wait` raises it."""
        try:
            with self.as_caller():
                if not self.work.test():
                    return False
        except Exception:
            return True
        self.order.close_up_to(self)
        return True

    def wait(self) -> _Result:
        with contextlib.suppress(Error):
            self.conclude()
        self.order.close_up_to(self)
        return self.conclude()

    def wait_on_stream(self) -> _Result:
        """Like `wait`, but for tensors on a GPU only the caller's stream waits."""
        self.order.order_on_streams_up_to(self)
        return self.wait()

    def conclude(self) -> _Result:
        with self.as_caller():
            return self.work.wait()
