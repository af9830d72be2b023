"""Broadcasts of a model's and an optimizer's state, and of objects."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree

from distinit.horovod import _operations
from distinit.horovod._basics import rank
from distinit.horovod._process_sets import ProcessSet, bad_value, global_process_set
from distinit.horovod.torch._collectives import broadcast_async_

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns `root_rank`'s object, which travels as a pickle."""
    return _operations.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns every rank's object, by rank."""
    return _operations.allgather_object(obj, name, global_process_set)


def broadcast_parameters(
    params: Mapping[str, torch.Tensor] | Iterable[Any], root_rank: int
) -> None:
    """In place, for a module's `state_dict()`, `named_parameters()` or `parameters()`."""
    if isinstance(params, Mapping):
        params = sorted(params.items())
    if isinstance(params, (torch.Tensor, torch.nn.Module)) or not isinstance(params, Iterable):
        raise bad_value(f"params cannot be this {type(params).__name__}; pass model.state_dict()")
    named = [item if isinstance(item, tuple) else (None, item) for item in params]
    for handle in [broadcast_async_(tensor, root_rank, name) for name, tensor in named]:
        handle.wait()


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives every rank `root_rank`'s state and options. `model` is not needed."""
    # The other ranks may have no state yet. So the root first sends the structure of its state,
    # with tensors that have no data, and then the tensors' values.
    is_root = rank() == root_rank
    state = optimizer.state_dict() if is_root else None
    forms = _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), state)
    forms = broadcast_object(forms, root_rank)
    if not is_root:
        state = _pytree.tree_map_only(
            torch.Tensor, lambda form: torch.empty_like(form, device="cpu"), forms
        )
    tensors = [leaf for leaf in _pytree.tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    broadcast_parameters([tensor.cpu() for tensor in tensors], root_rank)
    if not is_root:
        optimizer.load_state_dict(state)
