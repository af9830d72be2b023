"""Fingerprints of a model's tensors, by which a resume verifies what the framework has loaded."""

from collections.abc import Callable, Mapping

import torch

from distinit import _shards, _strict, _tensors
from distinit._audit import fingerprint
from distinit._collectives import on_rank_zero
from distinit._core import Group
from distinit._errors import printable
from distinit.torch._sharding import units

_MOST_NAMES_SHOWN = 5


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The module's parameters and buffers by name, if this rank can read them whole."""
    units.reshard(module)
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if _tensors.problem_with(tensor) is None}


def fingerprint_of(tensor: torch.Tensor) -> str:
    """Covers the type, the shape and the bytes. Checkpoints store it, so it must never change."""
    values = _tensors.readable(tensor, "the tensor").as_subclass(torch.Tensor).cpu()
    form = f"{values.dtype} {list(values.shape)}".encode()
    # An empty tensor or one with a single element may have any strides.
    flat = values.as_strided((values.numel(),), (1,))
    return fingerprint([form, flat.view(torch.uint8)])


def sharded_fingerprints_of(module: torch.nn.Module) -> dict[str, str]:
    """Collective for a sharded module, whose parameters it gathers one at a time."""
    units.reshard(module)
    return {
        name: fingerprint_of(_shards.whole(tensor))
        for name, tensor in module.named_parameters()
        if _shards.is_sharded(tensor)
    }


def fingerprints_of(
    module: torch.nn.Module, sharded: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Collective for a sharded module, unless `sharded` are its `sharded_fingerprints_of`."""
    known = dict(sharded_fingerprints_of(module) if sharded is None else sharded)
    known |= {name: fingerprint_of(tensor) for name, tensor in tensors_of(module).items()}
    in_order = (*module.named_parameters(), *module.named_buffers())
    return {name: known[name] for name, _ in in_order if name in known}


def unsaved_buffer_names(module: torch.nn.Module) -> set[str]:
    """The buffers that `state_dict()` leaves out."""
    return {
        f"{path}.{name}" if path else name
        for path, layer in module.named_modules()
        for name in getattr(layer, "_non_persistent_buffers_set", ())
    }


def require_loaded(
    group: Group,
    module: torch.nn.Module,
    saved: Mapping[str, str] | None,
    checkpoint: str,
    *,
    is_excused: Callable[[str, str | None], bool] = lambda _name, _fingerprint: False,
) -> None:
    """Collective. Refuses to go on unless rank 0's model has the tensors that were saved.

    `saved` are rank 0's `fingerprints_of` from the time of the save, if the checkpoint has them.
    `is_excused` may let a tensor differ, given its name and its fingerprint now.
    """
    sharded = sharded_fingerprints_of(module)

    def compare() -> None:
        if saved is None:
            return
        current = fingerprints_of(module, sharded)
        # A cache that the model has made since then is no part of the checkpoint.
        names = saved.keys() | (current.keys() - unsaved_buffer_names(module))
        wrong = [
            name
            for name in sorted(names)
            if saved.get(name) != current.get(name) and not is_excused(name, current.get(name))
        ]
        if not wrong:
            return
        shown = ", ".join(map(repr, wrong[:_MOST_NAMES_SHOWN]))
        _strict.refuse(
            group,
            printable(
                f"after loading {checkpoint!r}, {len(wrong)} of the model's {len(names)} tensors"
                f" differ from those that were saved, such as {shown}. Build the model as the"
                " first run did, with the same base weights and seed, and let no hook change it"
                " again on a resume. If the files are damaged, use another checkpoint"
            ),
        )

    on_rank_zero(group, compare, name="the check of the loaded weights")
