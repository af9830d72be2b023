"""Gives the C++ step driver access to a PyTorch module."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from distinit import _core, _tensors
from distinit._core import Group
from distinit._errors import bad_input
from distinit.torch._assignments import Assignments
from distinit.torch._counters import Counters
from distinit.torch._internals import BatchNorm
from distinit.torch._rank import device
from distinit.torch._settings import require_same_bits_possible
from distinit.torch._snapshot import Snapshot

_HOST = torch.device("cpu")


class Model:
    """Implements the C++ interface `StepModel`, whose header explains each method.

    The driver calls these methods through `src/python/step.cpp`. They list the module's tensors in
    a table, lend their memory as addresses, and hook autograd. An index is a row of that table. The
    driver makes all decisions.
    """

    def __init__(
        self, group: Group, module: torch.nn.Module, leaves: int, overlap: bool, is_sharded: bool
    ) -> None:
        self._group = group
        self._module = module
        self._leaves = leaves
        self._overlap = overlap
        self._is_sharded = is_sharded
        self._own_device = device(_core.context_of(group))
        # Where the step's gradients are summed.
        self._sum_device = _HOST

        self._snapshot = Snapshot(torch.nn.Module(), self._own_device)
        self._counters = Counters(group)
        self._assignments = Assignments(self._snapshot, self._own_device, self._counters)
        # Borrowed tensors, each with the dense copy that the driver works on.
        self._staged: list[tuple[Tensor, Tensor]] = []
        self._uncounted_calls: list[int] = []

        self._hooks: list[RemovableHandle] = []
        # Compiled autograd must not trace the hook.
        self._hook = torch.compiler.disable(_offer_gradient)
        # The gradients of the most recent micro-batch, and those that a GPU may still have to read.
        self._gradients: list[Tensor] = []
        self._offered: list[Tensor] = []
        self._totals: Tensor | None = None

    # The table

    def read_table(self) -> tuple[Any, ...]:
        snapshot = self._take_snapshot()
        self._assignments = Assignments(snapshot, self._own_device, self._counters)
        self._snapshot = snapshot
        return self._table_of(snapshot)

    def peek_table(self) -> tuple[Any, ...]:
        return self._table_of(self._take_snapshot())

    @property
    def layers(self) -> dict[str, torch.nn.Module]:
        """The module's layers by their paths, as they were when the step began."""
        return self._snapshot.layers

    def release_memories(self) -> None:
        self._snapshot.memories.clear()
        self._assignments.release()

    def check_settings(self) -> None:
        require_same_bits_possible(self._group, self.layers, self._leaves)
        self._counters.refuse_any_change()

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(self._module, self._own_device, takes_shards=self._is_sharded)

    def _table_of(self, snapshot: Snapshot) -> tuple[Any, ...]:
        problem = "" if self._own_device.type == "cuda" else "its PyTorch has no working CUDA"
        return snapshot.rows, snapshot.layer_rows, torch.get_num_threads(), problem

    # The GPU

    def use_gpu(self, uses_gpu: bool) -> None:
        self._sum_device = self._own_device if uses_gpu else _HOST

    def stream(self) -> int:
        return _stream_on(self._sum_device)

    def allocate(self, size_bytes: int, for_sum: bool) -> Tensor:
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=self._sum_device)
        if for_sum:
            self._totals = memory
        return memory

    # Values

    def borrow_values(self, indices: list[int]) -> list[int]:
        self._staged = []
        return [self._address_of(self._snapshot.values_at(index)) for index in indices]

    def return_values(self, were_written: bool) -> None:
        staged, self._staged = self._staged, []
        if were_written and staged:
            # Only this mode may write to all tensors, including those that it has made.
            with torch.inference_mode():
                for memory, copy in staged:
                    memory.copy_(copy)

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

    def undo_assignments(self, written: list[int], keeps_values: bool) -> tuple[bytes, list[int]]:
        return self._assignments.undo(written, keeps_values)

    def redo_assignments(self, description: bytes) -> list[str]:
        return self._assignments.redo(description)

    # Running statistics

    @contextlib.contextmanager
    def counting_calls(self) -> Iterator[None]:
        """Counts the calls of InstanceNorm layers, which do not count their batches themselves."""
        layers = self._snapshot.normalization_layers
        self._uncounted_calls = [0] * len(layers)
        with contextlib.ExitStack() as undo:
            for index, layer in enumerate(layers):
                if not isinstance(layer, BatchNorm):
                    hook = layer.register_forward_pre_hook(functools.partial(self._count, index))
                    undo.callback(hook.remove)
            yield

    def take_layer_activity(self) -> list[tuple[bool, int]]:
        calls, self._uncounted_calls = self._uncounted_calls, [0] * len(self._uncounted_calls)
        layers = self._snapshot.normalization_layers
        return [(bool(layer.training), count) for layer, count in zip(layers, calls, strict=True)]

    def _count(self, index: int, layer: torch.nn.Module, _inputs: Any) -> None:
        self._uncounted_calls[index] += layer.training

    # Gradients

    def hook_gradients(self, indices: list[int], offer: Callable[[int, int, int], None]) -> None:
        self._gradients = []
        for position, index in enumerate(indices):
            tensor = self._snapshot.tensors[index]
            if tensor.requires_grad and tensor.is_leaf and tensor.device == self._sum_device:
                offer_own = functools.partial(offer, position)
                hook = functools.partial(
                    self._hook, offer_own, self._offered, self._form_at(index), self._sum_device
                )
                self._hooks.append(tensor.register_post_accumulate_grad_hook(hook))

    def take_gradients(self, indices: list[int]) -> list[int | None]:
        """Clears each `grad`, so that autograd does not add the next micro-batch's to it."""
        self._unhook()
        self._gradients = []
        return [self._take_gradient(index) for index in indices]

    def set_gradients(self, indices: list[int], totals: list[Any]) -> None:
        """`totals` are tensors, or on a GPU their addresses."""
        self._release_gradients()
        parameters = [self._snapshot.tensors[index] for index in indices]
        flat, self._totals = self._totals, None
        if self._sum_device != _HOST:
            totals = _tensors_in(flat, totals, parameters)
        # torch.save refuses a storage that is seen as several types.
        shared_type = max(totals, key=Tensor.numel).dtype if totals else None
        for parameter, total in zip(parameters, totals, strict=True):
            # Without overlap each gradient has its own storage, which a script may resize or keep.
            may_share = self._overlap and (self._sum_device == _HOST or total.dtype == shared_type)
            parameter.grad = _laid_out_like(parameter, total if may_share else total.clone())

    def drop_gradients(self, indices: list[int]) -> None:
        self._release_gradients()
        tensors = self._snapshot.tensors
        for index in indices:
            tensors[index].grad = None

    def _form_at(self, index: int) -> tuple[torch.dtype, torch.Size]:
        """The type and shape that a tensor had when the step began."""
        memory = self._snapshot.memories[index]
        tensor = self._snapshot.tensors[index] if memory is None else memory
        return tensor.dtype, tensor.shape

    def _take_gradient(self, index: int) -> int | None:
        tensor, form = self._snapshot.tensors[index], self._form_at(index)
        gradient, tensor.grad = tensor.grad, None
        # The driver refuses a parameter that has been converted or resized.
        if gradient is None or (tensor.dtype, tensor.shape) != form:
            return None
        dense = _dense_on(self._sum_device, gradient)
        if (dense.dtype, dense.shape) != form:
            raise bad_input(
                f"the gradient of {self._snapshot.name_of(index)!r} is {dense.dtype}"
                f" {list(dense.shape)}; give it the type and shape of the parameter"
            )
        self._gradients.append(dense)
        return int(dense.data_ptr())

    def _release_gradients(self) -> None:
        self._unhook()
        self._gradients, self._offered = [], []

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _offer_gradient(
    offer: Callable[[int, int], None],
    offered: list[Tensor],
    form: tuple[torch.dtype, torch.Size],
    sum_device: torch.device,
    parameter: Tensor,
) -> None:
    """Hands a finished gradient to the driver, which may send it during the backward pass.

    A gradient of an unexpected form is left for the end of the micro-batch, where an error can
    reach all ranks.
    """
    gradient = parameter.grad
    if gradient is None or (gradient.dtype, gradient.shape) != form:
        return
    if _tensors.is_plain(gradient):
        dense = _dense_on(sum_device, gradient)
        if dense.is_cuda:
            offered.append(dense)
        offer(dense.data_ptr(), _stream_on(sum_device))


def _dense_on(sum_device: torch.device, gradient: Tensor) -> Tensor:
    dense: Tensor = _tensors.readable(gradient.to(sum_device), "a gradient")
    return dense


def _stream_on(sum_device: torch.device) -> int:
    return (
        int(torch.cuda.current_stream(sum_device).cuda_stream) if sum_device.type == "cuda" else 0
    )


def _tensors_in(flat: Any, addresses: list[int], parameters: list[Tensor]) -> list[Tensor]:
    """Makes a tensor at each address in `flat`. Views would not allow `detach_()`."""
    storage, start = flat.untyped_storage(), flat.data_ptr()
    return [
        flat.new_empty(0, dtype=like.dtype).set_(
            storage, (address - start) // like.dtype.itemsize, like.shape
        )
        for address, like in zip(addresses, parameters, strict=True)
    ]


def _laid_out_like(parameter: Tensor, values: Tensor) -> Tensor:
    """Fused optimizers need a gradient to be laid out as its parameter is."""
    if parameter.is_contiguous():
        return values.to(parameter.device)
    return torch.empty_like(parameter).copy_(values)
