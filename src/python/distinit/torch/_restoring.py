"""Undoes what an extra pass does to a model, such as a dummy pass or a spot check's repeat."""

import contextlib
import copy
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distinit import _tensors
from distinit.torch._sharding import units

_MOST_BYTES_ON_DEVICE = 1 << 20
# A subclass of these may refuse to be changed.
_CONTAINERS = {list, deque, set, dict, defaultdict, OrderedDict, Counter}


@contextlib.contextmanager
def model_restored(module: torch.nn.Module, parameter_bytes: float = math.inf) -> Iterator[None]:
    """Restores the layers' attributes, the buffers, and the parameters up to that total size."""
    containers = [(container, copy.copy(container)) for container in _containers_of(module)]
    tensors = _tensors_within(module, parameter_bytes)
    copies = [(tensor, tensor.data, _copy_of(tensor)) for tensor in tensors]
    try:
        yield
    finally:
        units.reshard(module)
        for container, content in containers:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(content)
        for tensor, memory, values in copies:
            _without_repeats(memory).copy_(values)
            tensor.data = memory


def _containers_of(module: torch.nn.Module) -> Iterator[Any]:
    """Each layer's attributes, the plain containers among them, and those in such dictionaries."""
    of_pytorch = vars(torch.nn.Module()).keys() - {"_parameters", "_buffers"}
    for layer in module.modules():
        yield vars(layer)
        for name, value in vars(layer).items():
            if type(value) in _CONTAINERS and name not in of_pytorch:
                yield value
                if isinstance(value, dict):
                    yield from (item for item in value.values() if type(item) in _CONTAINERS)


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written, but its view with each element once can."""
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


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
    return _without_repeats(tensor.detach()).to("cpu" if is_large else tensor.device, copy=True)
