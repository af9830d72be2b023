"""An operation in flight, as `torch.distributed` sees it."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed

from distinit import _arrays, _poller
from distinit._work import Work, after


class BackendWork(torch.distributed.Work):
    """`awaited` holds the works of one queue whose futures are open, oldest first."""

    def __init__(
        self,
        works: Sequence[Work[Any]],
        results: list[torch.Tensor],
        awaited: "collections.deque[BackendWork]",
    ) -> None:
        super().__init__()
        self._work = after(works, lambda *_results: None)
        self._results = results
        self._awaited = awaited
        self._future: torch.futures.Future | None = None
        self._gpus = [tensor.device for tensor in results[:1] if tensor.is_cuda]
        self._own_stream = _arrays.stream_kept(results)

    def is_completed(self) -> bool:
        # Copying the results belongs to the call, on whichever thread it happens.
        with self._own_stream(), torch.inference_mode():
            return self._work.test()

    def wait(self, _timeout: object = None) -> bool:
        streams = [torch.cuda.current_stream(gpu) for gpu in self._gpus]
        with self._own_stream(), torch.inference_mode():
            self._work.wait()
            for stream in streams:
                stream.wait_stream(torch.cuda.current_stream())
        return True

    def result(self) -> list[torch.Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            finished = torch.futures.Future(devices=self._gpus)
            # C++, such as DDP's, sees an error only if a callback has raised it.
            self._future = finished.then(lambda future: future.value())
            if _poller.is_unattended():
                self._resolve(finished)
            else:
                self._awaited.append(self)
                _poller.start(self._resolve_in_turn(finished))
        return self._future

    def _resolve_in_turn(self, finished: torch.futures.Future) -> _poller.Task:
        # Each work that is tested warns of a late rank.
        while self._awaited[0] is not self or not self._has_ended():
            yield
        self._awaited.popleft()
        self._resolve(finished)

    def _has_ended(self) -> bool:
        try:
            return self.is_completed()
        except Exception:
            return True

    def _resolve(self, finished: torch.futures.Future) -> None:
        with self._own_stream():
            try:
                self.wait()
            except Exception as error:
                finished.set_exception(error)
            else:
                finished.set_result(self._results)
