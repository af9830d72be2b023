"""Undoes what an extra pass does to a model, such as a dummy pass or a spot check's repeat."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from distinit import _tensors
from distinit.torch._sharding import units

_MOST_BYTES_ON_DEVICE = 1 << 20


@contextlib.contextmanager
def model_restored(module: torch.nn.Module, parameter_bytes: float = math.inf) -> Iterator[None]:
    """Restores the layers' attributes, the buffers, and the parameters up to that total size."""
    layers = list(module.modules())
    dictionaries = [
        (dictionary, dict(dictionary))
        for layer in layers
        for dictionary in (vars(layer), layer._parameters, layer._buffers)
    ]
    lists = [
        (value, list(value))
        for layer in layers
        for value in vars(layer).values()
        if type(value) is list
    ]
    tensors = _tensors_within(module, parameter_bytes)
    copies = [(tensor, tensor.data, _copy_of(tensor)) for tensor in tensors]
    try:
        yield
    finally:
        units.reshard(module)
        for dictionary, content in dictionaries:
            dictionary.clear()
            dictionary.update(content)
        for value, items in lists:
            value[:] = items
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
    is_large = tensor.nbytes > _MOST_BYTES_ON_DEVICE
    return tensor.detach().to("cpu" if is_large else tensor.device, copy=True)
