"""A module's parameters and buffers at one moment, and the table that describes them."""

import functools
from typing import Any

import torch
from torch import Tensor

from distinit import _shards, _tensors
from distinit._errors import printable
from distinit.torch._internals import NormalizationLayer


class Snapshot:
    """Lists a module's parameters and buffers for the step driver, without copying their values.

    `tensors` and `rows` have one entry for each tensor, at the same index. A row has the fields of
    the C++ `TensorInfo`. `layer_rows` describe the layers that have running statistics, by the
    indices of their three buffers and their momentum.
    """

    def __init__(
        self, module: torch.nn.Module, gpu: torch.device, *, takes_shards: bool = False
    ) -> None:
        """`gpu` is the rank's device. Without `takes_shards`, a sharded tensor is unreadable."""
        self._takes_shards = takes_shards
        self.layers: dict[str, torch.nn.Module] = dict(module.named_modules())
        self.tensors: list[Tensor] = []
        self.rows: list[tuple[Any, ...]] = []
        # By index, whether a tensor's values lie in plain memory.
        self._is_readable: list[bool] = []
        self._index_of: dict[int, int] = {}
        self._gpu = gpu if gpu.type == "cuda" else None
        for is_parameter, kind in ((True, "_parameters"), (False, "_buffers")):
            for path, layer in self.layers.items():
                for name, tensor in getattr(layer, kind).items():
                    if tensor is not None and id(tensor) not in self._index_of:
                        self._add(f"{path}.{name}" if path else name, tensor, is_parameter)

        self.normalization_layers: list[torch.nn.Module] = []
        self.layer_rows: list[tuple[Any, ...]] = []
        for layer in self.layers.values():
            # SyncBatchNorm gives all micro-batches one update, so micro-batch 0's is the right one.
            if isinstance(layer, NormalizationLayer) and not isinstance(
                layer, torch.nn.SyncBatchNorm
            ):
                self._add_normalization_layer(layer)

    def name_of(self, index: int) -> str:
        return str(self.rows[index][1])

    @functools.cached_property
    def memories(self) -> list[Tensor | None]:
        """By index, an alias of each tensor's memory. It survives an assignment to `data`."""
        return [
            tensor.data if is_readable else None
            for tensor, is_readable in zip(self.tensors, self._is_readable, strict=True)
        ]

    def values_at(self, index: int) -> Tensor:
        """The memory of a readable tensor, or this rank's shard of a sharded one."""
        memory = self.memories[index]
        values: Tensor = _shards.shard_of(self.tensors[index]) if memory is None else memory
        return values

    def _add(self, name: str, tensor: Tensor, is_parameter: bool) -> None:
        is_trainable = is_parameter and tensor.requires_grad
        is_sharded = self._takes_shards and _shards.is_sharded(tensor)
        is_readable = not is_sharded and _tensors.has_plain_values(tensor)
        shape, size_bytes, version, gradient_version = (), 0, 0, 0
        if is_readable:
            shape, size_bytes = tensor.shape, tensor.nbytes
        elif is_sharded:
            shape, size_bytes = tensor.shape, _shards.shard_of(tensor).nbytes
            version = tensor._version
        elif is_trainable:
            _tensors.require_values(tensor, f"parameter {name!r}")
            shape = tensor.shape
        elif not (torch.nn.parameter.is_lazy(tensor) or tensor.is_inference()):
            # Its values cannot be hashed, so only this counter shows a write.
            version = tensor._version
        if is_parameter and not is_trainable and tensor.is_leaf and tensor.grad is not None:
            gradient_version = id(tensor.grad) + tensor.grad._version

        self._index_of[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        self._is_readable.append(is_readable)
        self.rows.append(
            (
                id(tensor),
                printable(name),
                _name_of_type(tensor.dtype),
                shape,
                size_bytes,
                self._gpu is not None and tensor.device == self._gpu,
                is_parameter,
                is_trainable,
                version,
                gradient_version,
                is_sharded,
            )
        )

    def _add_normalization_layer(self, layer: torch.nn.Module) -> None:
        names = ("running_mean", "running_var", "num_batches_tracked")
        indices = [self._index_of.get(id(layer._buffers.get(name))) for name in names]
        has_values = all(index is not None and self._is_readable[index] for index in indices)
        if layer.track_running_stats and has_values:
            self.normalization_layers.append(layer)
            momentum = None if layer.momentum is None else float(layer.momentum)
            self.layer_rows.append((*indices, momentum))


@functools.cache
def _name_of_type(dtype: torch.dtype) -> str:
    return str(dtype)
