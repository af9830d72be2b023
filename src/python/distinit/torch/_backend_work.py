"""Operations in flight and their futures, as `torch.distributed` sees them.

A callback on a future may start collectives, as PowerSGD's do. All ranks must put those in the same
order, although the future ends at another moment on each. So once Python code holds a future, the
group's next collective waits until that future has run its callbacks. A future that stays in C++,
as those of DDP's buckets do, starts no collectives and delays nothing.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed

from distinit import _arrays, _caller, _continuations, _core
from distinit._in_order import InOrder, OrderedWork
from distinit._work import Work, after

_thread_state = threading.local()


@functools.cache
def notice_futures_for_python() -> None:
    """Wraps PyTorch's `Work.get_future`, which Python code calls and C++ code does not."""
    stock = torch.distributed.Work.get_future

    @functools.wraps(stock)
    def get_future(work: torch.distributed.Work) -> Any:
        _thread_state.is_python_asking = True
        try:
            return stock(work)
        finally:
            _thread_state.is_python_asking = False

    torch.distributed.Work.get_future = get_future


class WorkQueue:
    """The operations of one group. Their futures are resolved in the order of their creation."""

    def __init__(self) -> None:
        self._order = InOrder()
        # Each is set when that future has been resolved.
        self._latest_future = self._latest_python_future = threading.Event()
        self._latest_future.set()

    def start(
        self, launch: Callable[[], Sequence[Work[Any]]], results: list[torch.Tensor]
    ) -> "BackendWork":
        # The timeout lets Python run signal handlers.
        while _continuations.can_run_in_background() and not self._latest_python_future.wait(0.1):
            pass
        _core.set_script_site(_caller.sites_outside_pytorch())
        try:
            work = after(launch(), lambda *_results: None)
        finally:
            _core.set_script_site("")
        return BackendWork(self, self._order.add(work, _arrays.as_this_caller(results)), results)

    def resolve_later(self, work: OrderedWork[None], resolve: Callable[[], None]) -> None:
        previous, resolved = self._latest_future, threading.Event()
        self._latest_future = resolved
        if getattr(_thread_state, "is_python_asking", False):
            self._latest_python_future = resolved

        def resolve_in_turn() -> _continuations.Continuation:
            while not previous.is_set():
                yield math.inf
            while not work.has_ended():
                yield work.work
            resolve()
            resolved.set()

        _continuations.start(resolve_in_turn())


class BackendWork(torch.distributed.Work):
    """What each of the back end's operations returns to PyTorch."""

    def __init__(
        self, queue: WorkQueue, work: OrderedWork[None], results: list[torch.Tensor]
    ) -> None:
        super().__init__()
        self._queue = queue
        self._work = work
        self._results = results
        self._future: torch.futures.Future | None = None

    def is_completed(self) -> bool:
        return self._work.has_ended()

    def wait(self, _timeout: object = None) -> bool:
        self._work.wait_on_stream()
        return True

    def result(self) -> list[torch.Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            gpus = [tensor.device for tensor in self._results[:1] if tensor.is_cuda]
            self._finished = torch.futures.Future(devices=gpus)
            # C++ code, such as DDP's, sees an error only if a callback has raised it.
            self._future = self._finished.then(lambda future: future.value())
            if _continuations.can_run_in_background():
                self._queue.resolve_later(self._work, self._resolve)
            else:
                self._resolve()
        return self._future

    def _resolve(self) -> None:
        try:
            self.wait()
        except Exception as error:
            self._finished.set_exception(error)
        else:
            self._finished.set_result(self._results)
