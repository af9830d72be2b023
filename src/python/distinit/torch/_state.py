"""Broadcasts and audits a module's parameters and buffers."""

import torch

from distinit import _tensors
from distinit._audit import Audit
from distinit._collectives import broadcast
from distinit._core import Group
from distinit._sharing import errors_shared


def broadcast_parameters(dist: Group, module: torch.nn.Module, root: int = 0) -> None:
    """Collective. Copies `root`'s parameters and buffers into every other rank's.

    All ranks raise if names, types or shapes differ.
    """
    with errors_shared(dist):
        state = _state_of(module)
        for name, tensor in state.items():
            _tensors.require_values(tensor, f"the tensor {name!r}")
    for name, tensor in state.items():
        broadcast(dist, tensor, root, name=f"{name} {tensor.dtype} {list(tensor.shape)}")


def audit_module(audit: Audit, step: int, module: torch.nn.Module) -> None:
    """One collective. Checks that all ranks hold the same "gradients/NAME" and "weights/NAME"."""
    gradients = {f"gradients/{name}": tensor.grad for name, tensor in module.named_parameters()}
    weights = {f"weights/{name}": tensor for name, tensor in _state_of(module).items()}
    audit.replicated(step, "", gradients | weights)


def _state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
