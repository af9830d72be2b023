"""What a training step needs from PyTorch's private API. Check this file at each new release.

Other files also use a tensor's `_version` and a module's `_parameters`, `_buffers` and
`_non_persistent_buffers_set`. The back end and `_async_save.py` have private names of their own.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

# The base class of the BatchNorm layers, and the one that they share with InstanceNorm.
BatchNorm, NormalizationLayer = _BatchNorm, _NormBase


def compiled_graph_count() -> int:
    """How many graphs `torch.compile` has made so far. This does not import the compiler."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def has_dynamic_shapes() -> bool:
    """Whether `torch.compile` has seen a size change, and has therefore made it dynamic."""
    profile = sys.modules.get("torch._dynamo.pgo")
    return any(
        isinstance(entry.size, tuple) and not all(isinstance(size, int) for size in entry.size)
        for code in (getattr(profile, "_CODE_STATE", None) or {}).values()
        for entry in code.automatic_dynamic.values()
    )


def process_groups() -> list[Any]:
    if not torch.distributed.is_available():
        return []
    return list(torch.distributed.distributed_c10d._world.pg_map)


def collective_count(group: Any, ignored_backend: type) -> int:
    """How many collectives a process group has started, on its back ends for the CPU and GPUs."""
    backends = (group._get_backend(device) for device in group._device_types)
    return sum(
        backend._get_sequence_number_for_group()
        for backend in backends
        if not isinstance(backend, ignored_backend)
    )


def layout_test(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Returns a test, written in C++, whether its arguments are like these tensors one by one.

    It compares their classes, types, devices, shapes, strides and `requires_grad`. It may also fail
    because a mode such as autocast has changed. It holds no reference to the tensors.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    test: Callable[..., bool] = guards.check
    return test


def are_only_users_of_storage(tensors: list[torch.Tensor]) -> bool:
    """Whether nothing else refers to these tensors' storages.

    A storage that Python has ever asked for has one more reference, and so fails this test.
    """
    return set(map(torch._C._storage_Use_Count, map(torch._C._storage_address, tensors))) <= {1}


def is_only_tensor_of(storage: torch.UntypedStorage) -> bool:
    """Whether exactly one tensor uses the storage, besides this object."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def hide_worker_info() -> None:
    """Makes `get_worker_info()` return None in this process, as it does outside a worker."""
    torch.utils.data._utils.worker._worker_info = None
