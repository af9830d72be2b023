"""Gives the C++ step driver access to a PyTorch module."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from distinit import _core
from distinit._core import Group
from distinit.torch._assignments import Assignments
from distinit.torch._counters import Counters
from distinit.torch._internals import BatchNorm
from distinit.torch._model_gradients import ModelGradients, stream_on
from distinit.torch._rank import device
from distinit.torch._settings import layers_to_check, require_same_bits_possible
from distinit.torch._snapshot import Snapshot

_HOST = torch.device("cpu")


class Model:
    """Implements the C++ interface `StepModel`, whose header explains each method.

    The driver calls these methods through `src/python/step.cpp`. They list the module's tensors in
    a table, and lend their memory as addresses. An index is a row of that table. The methods for
    gradients are those of `gradients`. The driver makes all decisions.
    """

    def __init__(
        self, group: Group, module: torch.nn.Module, leaves: int, overlap: bool, is_sharded: bool
    ) -> None:
        self._group = group
        self._module = module
        self._leaves = leaves
        self._is_sharded = is_sharded
        self._own_device = device(_core.context_of(group))
        # Where the step's gradients are summed.
        self._sum_device = _HOST

        self._counters = Counters(group)
        self.gradients = ModelGradients(overlap)
        self._adopt(Snapshot(torch.nn.Module(), self._own_device))
        self._assignments = Assignments(self.snapshot, self._own_device, self._counters)
        # The number of threads in the latest table, or 0 before the first.
        self._threads = 0
        # Borrowed tensors, each with the dense copy that the driver works on.
        self._staged: list[tuple[Tensor, Tensor]] = []
        self._uncounted_calls: list[int] = []

    # The table

    def read_table(self) -> tuple[Any, ...] | None:
        self.snapshot.expect_changes()
        is_new = self._threads != torch.get_num_threads() or not self.snapshot.is_current()
        if is_new:
            self._adopt(self._take_snapshot())
            self._threads = torch.get_num_threads()
        self.snapshot.hold_memories()
        self._assignments = Assignments(self.snapshot, self._own_device, self._counters)
        return self._table_of(self.snapshot) if is_new else None

    def peek_table(self) -> tuple[Any, ...] | None:
        return None if self.snapshot.is_current() else self._table_of(self._take_snapshot())

    @property
    def attribute_types(self) -> set[type]:
        """The types of the layers' attributes, as they were when the step began."""
        return self._assignments.attribute_types

    def release_memories(self) -> None:
        self.snapshot.memories.clear()
        self._assignments.release()

    def check_settings(self) -> None:
        require_same_bits_possible(self._group, self._layers_to_check, self._leaves)
        self._counters.refuse_any_change()

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(self._module, self._own_device, takes_shards=self._is_sharded)

    def _adopt(self, snapshot: Snapshot) -> None:
        self.snapshot = self.gradients.snapshot = snapshot
        self._layers_to_check = layers_to_check(snapshot.layers)
        # By index, the address of each tensor that has been lent without a copy.
        self._direct_addresses: list[int | None] = [None] * len(snapshot.tensors)

    def _table_of(self, snapshot: Snapshot) -> tuple[Any, ...]:
        problem = "" if self._own_device.type == "cuda" else "its PyTorch has no working CUDA"
        return snapshot.rows, snapshot.layer_rows, torch.get_num_threads(), problem

    # The GPU

    def use_gpu(self, uses_gpu: bool) -> None:
        self._sum_device = self.gradients.sum_device = self._own_device if uses_gpu else _HOST
        self._direct_addresses = [None] * len(self._direct_addresses)

    def stream(self) -> int:
        return stream_on(self._sum_device)

    def allocate(self, size_bytes: int, for_sum: bool) -> Tensor | None:
        try:
            if for_sum:
                return self.gradients.memory_for_totals(size_bytes)
            return torch.empty(size_bytes, dtype=torch.uint8, device=self._sum_device)
        except torch.cuda.OutOfMemoryError:
            return None

    # Values

    def borrow_values(self, indices: list[int]) -> list[int]:
        self._staged = []
        # A micro-batch that has changed the module may also have freed a tensor's memory.
        if not self.snapshot.is_current():
            return [self._address_of(self.snapshot.values_at(index)) for index in indices]
        known = self._direct_addresses
        return [known[index] or self._lend(index) for index in indices]

    def return_values(self, were_written: bool) -> None:
        staged, self._staged = self._staged, []
        if were_written and staged:
            # Only this mode may write to all tensors, including those that it has made.
            with torch.inference_mode():
                for memory, copy in staged:
                    memory.copy_(copy)

    def _lend(self, index: int) -> int:
        address = self._address_of(self.snapshot.values_at(index))
        memory = self.snapshot.memories[index]
        if memory is not None and address == memory.data_ptr():
            self._direct_addresses[index] = address
        return address

    def _address_of(self, memory: Any) -> int:
        """Lends a tensor's values, through a copy if they are not dense or not within reach."""
        if not memory.untyped_storage().data_ptr():
            return 0
        is_reachable = memory.is_cpu or memory.device == self._sum_device
        if not memory.is_contiguous():
            memory = memory.permute(sorted(range(memory.ndim), key=memory.stride, reverse=True))
        elif is_reachable:
            return int(memory.data_ptr())
        dense = (memory if is_reachable else memory.cpu()).contiguous()
        if dense is not memory:
            self._staged.append((memory, dense))
        return int(dense.data_ptr())

    def undo_assignments(
        self, find_written: Callable[[], list[int]], keeps_values: bool
    ) -> tuple[bytes, list[int]]:
        return self._assignments.undo(find_written, keeps_values)

    def redo_assignments(self, description: bytes) -> list[str]:
        return self._assignments.redo(description)

    # Running statistics

    @contextlib.contextmanager
    def counting_calls(self) -> Iterator[None]:
        """Counts the calls of InstanceNorm layers, which do not count their batches themselves."""
        layers = self.snapshot.normalization_layers
        self._uncounted_calls = [0] * len(layers)
        with contextlib.ExitStack() as undo:
            for index, layer in enumerate(layers):
                if not isinstance(layer, BatchNorm):
                    hook = layer.register_forward_pre_hook(functools.partial(self._count, index))
                    undo.callback(hook.remove)
            yield

    def take_layer_activity(self) -> list[tuple[bool, int]]:
        calls, self._uncounted_calls = self._uncounted_calls, [0] * len(self._uncounted_calls)
        layers = self.snapshot.normalization_layers
        return [(bool(layer.training), count) for layer, count in zip(layers, calls, strict=True)]

    def _count(self, index: int, layer: torch.nn.Module, _inputs: Any) -> None:
        self._uncounted_calls[index] += layer.training
