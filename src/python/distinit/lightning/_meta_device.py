"""Gives values to the tensors of a module that was made on the meta device."""

import math

import torch

from distinit import _shards, _tensors
from distinit._errors import bad_input


def materialize(module: torch.nn.Module, device: torch.device) -> None:
    """Gives memory to the tensors on the meta device, and calls their layers' `reset_parameters`.

    Lightning's own function would wipe the other tensors too. The new memory is marked, so that
    `require_filled` finds whatever neither that method nor a checkpoint has written.
    """
    if not any(tensor.is_meta for tensor in _tensors_of(module).values()):
        return
    on_meta = [
        layer
        for layer in module.modules()
        if {tensor.is_meta for tensor in _tensors_of(layer, recurse=False).values()} == {True}
    ]
    module._apply(
        lambda tensor: (
            torch.empty_like(tensor, device=device).fill_(_mark_for(tensor))
            if tensor.is_meta
            else tensor
        )
    )
    for layer in on_meta:
        getattr(layer, "reset_parameters", lambda: None)()


def require_filled(module: torch.nn.Module) -> None:
    for name, tensor in _tensors_of(module).items():
        values = _shards.shard_of(tensor) if _shards.is_sharded(tensor) else tensor
        if (
            values.dtype == torch.bool
            or not values.numel()
            or not _tensors.has_plain_values(values)
        ):
            continue
        is_marked = values.isnan() if values.is_floating_point() else values == _mark_for(values)
        if is_marked.all():
            raise bad_input(
                f"{name!r} has no values, as after it was made on the meta device; give its layer a"
                " reset_parameters, or call to_empty and initialize the model in configure_model"
            )


def _mark_for(tensor: torch.Tensor) -> float:
    is_integer = not (
        tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    )
    return torch.iinfo(tensor.dtype).max if is_integer else math.nan


def _tensors_of(module: torch.nn.Module, *, recurse: bool = True) -> dict[str, torch.Tensor]:
    return dict((*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)))
