"""For the adapters, whose operations end with work in Python, such as a division or a copy."""

import collections
import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from distinit import _core
from distinit._errors import Error
from distinit._work import Work

_Result = TypeVar("_Result")


class InOrder:
    """One group's operations. Scripts take an earlier one for finished once a later one is."""

    def __init__(self) -> None:
        self._open: collections.deque[OrderedWork[Any]] = collections.deque()
        self._lock = threading.RLock()

    def add(
        self, work: Work[_Result], as_caller: Callable[[], AbstractContextManager[None]]
    ) -> "OrderedWork[_Result]":
        ordered = OrderedWork(self, work, as_caller)
        self._open.append(ordered)
        return ordered

    def close_up_to(self, last: "OrderedWork[Any]") -> None:
        """The group has finished `last`, so none of this blocks."""
        with self._lock:
            while last.is_open:
                oldest = self._open.popleft()
                oldest.is_open = False
                try:
                    oldest.conclude()
                except Error as error:
                    if oldest is not last:
                        _core.alert(f"an operation that nobody has waited for has failed: {error}")


class OrderedWork(Generic[_Result]):
    def __init__(
        self,
        order: InOrder,
        work: Work[_Result],
        as_caller: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.is_open = True
        self._order = order
        self._work = work
        self._as_caller = as_caller

    def has_ended(self) -> bool:
        """Also by an error, which `wait` raises."""
        try:
            with self._as_caller():
                if not self._work.test():
                    return False
        except Exception:
            return True
        self._order.close_up_to(self)
        return True

    def wait(self) -> _Result:
        with contextlib.suppress(Error):
            self.conclude()
        self._order.close_up_to(self)
        return self.conclude()

    def conclude(self) -> _Result:
        with self._as_caller():
            return self._work.wait()
