"""A module's parameters and buffers at one moment, and the table that describes them."""

import functools
import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from distinit import _core, _shards, _tensors
from distinit._errors import printable
from distinit.torch._internals import NormalizationLayer, layout_test

# The dictionaries in which a layer keeps its layers and its tensors.
_REGISTRIES = ("_modules", "_parameters", "_buffers")


class Snapshot:
    """Lists a module's parameters and buffers for the step driver, without copying their values.

    `tensors` and `rows` have one entry for each tensor, at the same index. A row has the fields of
    the C++ `TensorInfo`. `layer_rows` describe the layers that have running statistics, by the
    indices of their three buffers and their momentum.

    Making one is slow, so it is kept for as long as `is_current`. That test runs after every
    micro-batch, and has no loop in Python over ordinary tensors.
    """

    def __init__(
        self, module: torch.nn.Module, gpu: torch.device, *, takes_shards: bool = False
    ) -> None:
        """`gpu` is the rank's device. Without `takes_shards`, a sharded tensor is unreadable."""
        self._takes_shards = takes_shards
        self.layers: dict[str, torch.nn.Module] = dict(module.named_modules())
        self.layer_list = list(self.layers.values())
        # For each kind of dictionary, a copy of each layer's.
        self.registries = {
            kind: _core.copy_dictionaries(self.layer_list, kind) for kind in _REGISTRIES
        }
        self.tensors: list[Tensor] = []
        self.rows: list[tuple[Any, ...]] = []
        # By index, whether a tensor's values lie in plain memory.
        self._is_readable: list[bool] = []
        self._index_of: dict[int, int] = {}
        self._gpu = gpu if gpu.type == "cuda" else None
        for is_parameter, kind in ((True, "_parameters"), (False, "_buffers")):
            for path, registry in zip(self.layers, self.registries[kind], strict=True):
                for name, tensor in registry.items():
                    if tensor is not None and id(tensor) not in self._index_of:
                        self._add(
                            printable(f"{path}.{name}" if path else name), tensor, is_parameter
                        )
        parameters = itertools.chain.from_iterable(map(dict.values, self.registries["_parameters"]))
        self.parameter_ids = frozenset(id(tensor) for tensor in parameters if tensor is not None)

        self.normalization_layers: list[torch.nn.Module] = []
        self.layer_rows: list[tuple[Any, ...]] = []
        # SyncBatchNorm's statistics already cover all micro-batches, so micro-batch 0's are right.
        self._possible_normalization_layers = [
            layer
            for layer in self.layer_list
            if isinstance(layer, NormalizationLayer)
            and not isinstance(layer, torch.nn.SyncBatchNorm)
        ]
        for layer in self._possible_normalization_layers:
            self._add_normalization_layer(layer)

        self._readable = list(itertools.compress(self.tensors, self._is_readable))
        self._unreadable = [
            index for index, is_readable in enumerate(self._is_readable) if not is_readable
        ]
        self._frozen = [
            tensor
            for tensor in self._readable
            if id(tensor) in self.parameter_ids and not tensor.requires_grad
        ]
        self._has_same_layout = layout_test(self._readable)
        self._observed = self._observe()
        self._is_current: bool | None = None
        self.requires_grad = [tensor.requires_grad for tensor in self.tensors]
        # By index, each tensor's type and the shape in its row.
        self.forms = [
            (tensor.dtype, row[3]) for tensor, row in zip(self.tensors, self.rows, strict=True)
        ]
        # By index, an alias of a readable tensor's memory, which survives an assignment to `data`.
        # They are held only during a step, since the program may move the model between steps.
        self.memories: list[Tensor | None] = []

    def is_current(self) -> bool:
        """Whether a new snapshot would be the same. The answer is kept until `expect_changes`."""
        if self._is_current is None:
            self._is_current = self._compare_with_module()
        return self._is_current

    def expect_changes(self) -> None:
        """Call this whenever code that may change the module has run."""
        self._is_current = None

    def hold_memories(self) -> None:
        self.memories = list(map(operator.attrgetter("data"), self._readable))
        for index in self._unreadable:
            self.memories.insert(index, None)

    def name_of(self, index: int) -> str:
        return str(self.rows[index][1])

    def values_at(self, index: int) -> Tensor:
        """The memory of a readable tensor, or this rank's shard of a sharded one."""
        memory = self.memories[index]
        values: Tensor = _shards.shard_of(self.tensors[index]) if memory is None else memory
        return values

    def _compare_with_module(self) -> bool:
        for kind, copies in self.registries.items():
            if _core.changed_dictionaries(self.layer_list, kind, copies):
                return False
        if not self._has_same_layout(*self._readable) or self._observe() != self._observed:
            return False
        for index in self._unreadable:
            tensor = self.tensors[index]
            row, _ = self._row_of(self.name_of(index), tensor, id(tensor) in self.parameter_ids)
            if row != self.rows[index]:
                return False
        return True

    def _observe(self) -> tuple[list[Any], ...]:
        """What may change although the layers hold the same tensors, with the same layout."""
        return (
            list(map(Tensor.data_ptr, self._readable)),
            list(map(_layer_settings_of, self._possible_normalization_layers)),
            [_gradient_version(tensor) for tensor in self._frozen if tensor.grad is not None],
        )

    def _add(self, name: str, tensor: Tensor, is_parameter: bool) -> None:
        row, is_readable = self._row_of(name, tensor, is_parameter)
        self._index_of[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        self.rows.append(row)
        self._is_readable.append(is_readable)

    def _row_of(
        self, name: str, tensor: Tensor, is_parameter: bool
    ) -> tuple[tuple[Any, ...], bool]:
        """Returns the tensor's row, and whether its values lie in plain memory."""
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
            gradient_version = _gradient_version(tensor)
        row = (
            id(tensor),
            name,
            _name_of_type(tensor.dtype),
            shape,
            size_bytes,
            self._gpu is not None and tensor.device == self._gpu,
            tensor.is_cpu,
            is_parameter,
            is_trainable,
            version,
            gradient_version,
            is_sharded,
        )
        return row, is_readable

    def _add_normalization_layer(self, layer: torch.nn.Module) -> None:
        names = ("running_mean", "running_var", "num_batches_tracked")
        indices = [self._index_of.get(id(layer._buffers.get(name))) for name in names]
        has_values = all(index is not None and self._is_readable[index] for index in indices)
        momentum, has_statistics = _layer_settings_of(layer)
        if has_statistics and has_values:
            self.normalization_layers.append(layer)
            self.layer_rows.append((*indices, momentum))


def _layer_settings_of(layer: Any) -> tuple[float | None, bool]:
    """The momentum may be a tensor, which the program changes in place."""
    return None if layer.momentum is None else float(layer.momentum), layer.track_running_stats


def _gradient_version(frozen: Any) -> int:
    return id(frozen.grad) + int(frozen.grad._version)


@functools.cache
def _name_of_type(dtype: torch.dtype) -> str:
    return str(dtype)
