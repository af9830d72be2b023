"""Writes a checkpoint on a thread of its own, from a copy of the state in host memory."""

import atexit
import copy
import functools
import os
import sys
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from distinit import _tensors
from distinit._errors import Error

# The saves whose outcome nobody has asked for yet.
_unfinished: set[futures.Future[None]] = set()


def start(write: Callable[[], None]) -> futures.Future[None]:
    """Python waits for it before it exits. Pass the result to `finish`."""
    future = _executor().submit(write)
    _unfinished.add(future)
    return future


def finish(future: futures.Future[None]) -> None:
    """Waits for the save, and raises its error."""
    _unfinished.discard(future)
    future.result()


def wait_for_all() -> None:
    futures.wait(_unfinished)


class HostCopy:
    """Copies states to host memory. It uses the same memory each time, which is much faster."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def of(self, state: Any) -> Any:
        """The result is valid until the next call. Tied tensors stay tied."""
        earlier, self._buffers = iter(self._buffers), []
        by_memory: dict[Any, Tensor] = {}
        by_id: dict[int, Any] = {}
        tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]
        for tensor in filter(_tensors.has_plain_values, tensors):
            memory = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if memory not in by_memory:
                buffer = next(earlier, None)
                if buffer is None or (buffer.dtype, buffer.shape) != (tensor.dtype, tensor.shape):
                    buffer = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
                self._buffers.append(buffer)
                by_memory[memory] = buffer.copy_(tensor.detach())
            by_id[id(tensor)] = by_memory[memory]
        return copy.deepcopy(state, by_id)


@functools.cache
def _executor() -> futures.ThreadPoolExecutor:
    atexit.register(_fail_if_a_save_has, os.getpid())
    return futures.ThreadPoolExecutor(1, "distinit-checkpoint")


def _fail_if_a_save_has(rank_pid: int) -> None:
    for future in _unfinished if os.getpid() == rank_pid else ():
        if error := future.exception():
            try:
                sys.excepthook(Error, Error(f"the last checkpoint was not saved: {error}"), None)
            finally:
                # Python ignores what an exit handler raises, and would keep the status 0.
                os._exit(1)
