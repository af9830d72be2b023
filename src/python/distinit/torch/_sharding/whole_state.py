"""Converts between a sharded model's state and the whole tensors of an ordinary checkpoint."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from distinit import _shards
from distinit.torch._sharding import units


def gathered(state: Mapping[str, Any], *, is_kept: bool) -> dict[str, Any]:
    """Collective. Gathers a `state_dict` into host memory, one tensor at a time.

    The result is empty unless `is_kept`. Tied tensors stay tied.
    """
    result = {}
    by_storage: dict[Any, Tensor] = {}
    for name, value in state.items():
        if not _shards.is_sharded(value):
            result[name] = value
            continue
        storage = _shards.shard_of(value).untyped_storage()
        if storage not in by_storage:
            whole = _shards.whole(value)
            by_storage[storage] = whole.cpu() if is_kept else torch.empty(0)
        result[name] = by_storage[storage]
    return result if is_kept else {}


@contextlib.contextmanager
def accepted_by(module: torch.nn.Module) -> Iterator[None]:
    """Lets the module's `load_state_dict` take whole tensors for its sharded parameters."""

    def split(_module: torch.nn.Module, state: dict[str, Any], *_rest: Any) -> None:
        units.reshard(module)
        for name, own in module.state_dict().items():
            if name in state:
                state[name] = _split_like(own, state[name])

    if not units.is_sharded(module):
        yield
        return
    with module.register_load_state_dict_pre_hook(split):
        yield


def split_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Shards what the optimizer has loaded from an ordinary checkpoint."""
    for parameter, state in optimizer.state.items():
        state.update({name: _split_like(parameter, value) for name, value in state.items()})


def _split_like(like: Any, value: Any) -> Any:
    is_whole = isinstance(value, Tensor) and not _shards.is_distributed(value)
    if _shards.is_sharded(like) and is_whole and value.shape == like.shape:
        return _shards.split_like(like, value)
    return value
