"""Lets a rank without a micro-batch run the script's forward pass, and leaves no trace of it."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from distinit import _tensors
from distinit.torch._sharding import units

# Parameters beyond this total are not copied after a rank's last micro-batch. The step then gives
# them what micro-batch 0 has written, and the next one would notice any other write.
_MOST_PARAMETER_BYTES = 64 << 20


@contextlib.contextmanager
def dummy_pass(module: torch.nn.Module, *, precedes_micro_batch: bool) -> Iterator[None]:
    """Undoes what the block does to `module`, and frees its activations without a backward pass."""
    dictionaries = [
        (dictionary, dict(dictionary))
        for layer in module.modules()
        for dictionary in (vars(layer), layer._parameters, layer._buffers)
    ]
    budget = math.inf if precedes_micro_batch else _MOST_PARAMETER_BYTES
    copies = [(tensor, tensor.data, _copy_of(tensor)) for tensor in _tensors_within(module, budget)]
    activations: list[Tensor] = []

    def keep(activation: Tensor) -> int:
        activations.append(activation.detach())
        return len(activations) - 1

    try:
        with torch.autograd.graph.saved_tensors_hooks(keep, activations.__getitem__):
            yield
    finally:
        activations.clear()
        units.forget_pass(module)
        units.reshard(module)
        for dictionary, content in dictionaries:
            dictionary.clear()
            dictionary.update(content)
        for tensor, memory, values in copies:
            tensor.data = memory.copy_(values)


def _tensors_within(module: torch.nn.Module, budget: float) -> Iterator[Tensor]:
    """All buffers, and the smallest parameters that fit into `budget` bytes."""
    yield from filter(_tensors.has_plain_values, module.buffers())
    parameters = filter(_tensors.has_plain_values, module.parameters())
    for parameter in sorted(parameters, key=lambda tensor: tensor.nbytes):
        budget -= parameter.nbytes
        if budget >= 0:
            yield parameter


def _copy_of(tensor: Tensor) -> Tensor:
    """A large tensor's copy waits in host memory."""
    is_large = tensor.nbytes > _MOST_PARAMETER_BYTES // 64
    return tensor.detach().to("cpu" if is_large else tensor.device, copy=True)
