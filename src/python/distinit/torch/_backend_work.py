"""Operations in flight and their futures, as `torch.distributed` sees them."""

import collections
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed

from distinit import _arrays, _caller, _core, _poller
from distinit._in_order import InOrder, OrderedWork
from distinit._work import Work, after


class WorkQueue:
    """Operations that run one after another."""

    def __init__(self) -> None:
        self._order = InOrder()
        # Those whose futures are open, oldest first.
        self._awaited: collections.deque[BackendWork] = collections.deque()
        self._latest_for_python = threading.Event()
        self._latest_for_python.set()

    def start(
        self, launch: Callable[[], Sequence[Work[Any]]], results: list[torch.Tensor]
    ) -> "BackendWork":
        # A future's callbacks may start collectives, as PowerSGD's do. All ranks must put those
        # before this one, whenever the future happens to end.
        while not (_poller.is_unattended() or self._latest_for_python.wait(0.1)):
            pass
        _core.set_script_site(_caller.sites_outside_pytorch())
        try:
            work = after(launch(), lambda *_results: None)
        finally:
            _core.set_script_site("")
        return BackendWork(self, self._order.add(work, _arrays.as_this_caller(results)), results)

    def resolve_later(self, work: "BackendWork", *, is_for_python: bool) -> None:
        resolved = threading.Event()
        if is_for_python:
            self._latest_for_python = resolved
        self._awaited.append(work)

        def resolve_in_turn() -> _poller.Task:
            # Each work that is tested warns of a late rank.
            while self._awaited[0] is not work or not work.is_completed():
                yield
            self._awaited.popleft()
            work.resolve()
            resolved.set()

        _poller.start(resolve_in_turn())


class BackendWork(torch.distributed.Work):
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
        self._work.wait()
        return True

    def result(self) -> list[torch.Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            gpus = [tensor.device for tensor in self._results[:1] if tensor.is_cuda]
            self._finished = torch.futures.Future(devices=gpus)
            # C++, such as DDP's, sees an error only if a callback has raised it.
            self._future = self._finished.then(lambda future: future.value())
            if _poller.is_unattended():
                self.resolve()
            else:
                # DDP's own callbacks start nothing, and its buckets should not wait for each other.
                caller = sys._getframe().f_back
                is_for_python = caller is not None and "get_future" in caller.f_code.co_names
                self._queue.resolve_later(self, is_for_python=is_for_python)
        return self._future

    def resolve(self) -> None:
        try:
            self.wait()
        except Exception as error:
            self._finished.set_exception(error)
        else:
            self._finished.set_result(self._results)
