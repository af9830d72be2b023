"""Broadcasts and audits a module's parameters and buffers."""

import torch

from distinit import _shards, _tensors
from distinit._audit import Audit
from distinit._collectives import broadcast
from distinit._core import Group
from distinit._sharing import errors_shared
from distinit.torch._sharding import units


def broadcast_parameters(dist: Group, module: torch.nn.Module, root: int = 0) -> None:
    """Collective. Copies `root`'s parameters and buffers into every other rank's.

    All ranks raise if names, types or shapes differ. It leaves out what FSDP2 has sharded, so call
    it before `fully_shard`.
    """
    with errors_shared(dist):
        named = _state_of(module).items()
        state = {name: tensor for name, tensor in named if not _shards.is_sharded(tensor)}
        for name, tensor in state.items():
            _tensors.require_values(tensor, f"the tensor {name!r}")
    for name, tensor in state.items():
        broadcast(dist, tensor, root, name=f"{name} {tensor.dtype} {list(tensor.shape)}")


def audit_module(audit: Audit, step: int, module: torch.nn.Module) -> None:
    """Collective. Checks that all ranks hold the same "gradients/NAME" and "weights/NAME"."""
    weights = {f"weights/{name}": tensor for name, tensor in _state_of(module).items()}
    gradients = {f"gradients/{name}": tensor.grad for name, tensor in module.named_parameters()}
    audit.replicated(step, "", gradients | weights)


def _state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    units.reshard(module)
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
