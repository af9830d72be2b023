"""Gives values to the tensors of a module that was made on the meta device."""

import torch

from distinit import _shards
from distinit._errors import bad_input

# New memory is filled with this byte, which makes a NaN of any floating-point type.
_UNSET = 0xFF


def materialize(module: torch.nn.Module, device: torch.device) -> list[str]:
    """Gives memory to the tensors on the meta device, and returns their names.

    It calls `reset_parameters` of each layer that has only such tensors. Lightning's own function
    would wipe the other tensors too.
    """
    names = [name for name, tensor in _tensors_of(module).items() if tensor.is_meta]
    if not names:
        return names
    on_meta = [
        layer
        for layer in module.modules()
        if {tensor.is_meta for tensor in _tensors_of(layer, recurse=False).values()} == {True}
    ]

    def with_memory(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            tensor = torch.empty_like(tensor, device=device, memory_format=torch.contiguous_format)
            _own_bytes(tensor).fill_(_UNSET)
        return tensor

    module._apply(with_memory)
    for layer in on_meta:
        getattr(layer, "reset_parameters", lambda: None)()
    return names


def holds_meta_tensors(module: torch.nn.Module) -> bool:
    return any(tensor.is_meta for tensor in _tensors_of(module).values())


def require_filled(module: torch.nn.Module, names: list[str]) -> None:
    """Refuses a tensor from `materialize` that neither its layer nor a checkpoint has written."""
    tensors = _tensors_of(module)
    for name in names:
        own = _own_bytes(tensors[name])
        if len(own) and (own == _UNSET).all():
            raise bad_input(
                f"{name!r} has no values, since it was made on the meta device; give its layer a"
                " reset_parameters, or call to_empty and initialize the model in configure_model"
            )


def _own_bytes(tensor: torch.Tensor) -> torch.Tensor:
    own: torch.Tensor = _shards.local_part(tensor)
    return own.detach().reshape(-1).view(torch.uint8)


def _tensors_of(module: torch.nn.Module, *, recurse: bool = True) -> dict[str, torch.Tensor]:
    return dict((*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)))
