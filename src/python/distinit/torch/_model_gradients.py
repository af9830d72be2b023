"""Takes a module's gradients for the C++ step driver, and gives their sums back."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from distinit import _tensors
from distinit._errors import bad_input
from distinit.torch._internals import are_only_users_of_storage, is_only_tensor_of, layout_test
from distinit.torch._snapshot import Snapshot

_HOST = torch.device("cpu")
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class _UsualGradients:
    """Gradients that have been examined one by one, and needed no copy.

    Later gradients that are like them skip that examination, which would be slow in every step.
    """

    snapshot: Snapshot
    sum_device: torch.device
    indices: list[int]
    has_same_layout: Callable[..., bool]


class ModelGradients:
    """The gradients' methods of the C++ interface `StepModel`, whose header explains them.

    The `Model` that owns it keeps `snapshot` and `sum_device` up to date.
    """

    snapshot: Snapshot

    def __init__(self, overlap: bool) -> None:
        self.sum_device = _HOST
        self._overlap = overlap
        self._hooks: list[RemovableHandle] = []
        # Compiled autograd must not trace the hook.
        self._hook = torch.compiler.disable(_offer_gradient)
        # The gradients of the most recent leaf, and those that a GPU may still have to read.
        self._taken: list[Tensor] = []
        self._offered: list[Tensor] = []
        self._totals: Tensor | None = None
        self._usual: _UsualGradients | None = None

    def memory_for_totals(self, size_bytes: int) -> Tensor:
        """It is always new, since only PyTorch knows which streams still read the old totals."""
        self._totals = None
        self._totals = torch.empty(size_bytes, dtype=torch.uint8, device=self.sum_device)
        return self._totals

    def hook_gradients(self, indices: list[int], offer: Callable[[int, int, int], None]) -> None:
        self._taken = []
        for position, index in enumerate(indices):
            tensor = self.snapshot.tensors[index]
            if tensor.requires_grad and tensor.is_leaf and tensor.device == self.sum_device:
                offer_own = functools.partial(offer, position)
                hook = functools.partial(
                    self._hook,
                    offer_own,
                    self._offered,
                    self.snapshot.forms[index],
                    self.sum_device,
                )
                self._hooks.append(tensor.register_post_accumulate_grad_hook(hook))

    def take_gradients(self, indices: list[int]) -> list[int | None]:
        self._unhook()
        self._taken = []
        used, gradients = self._remove_gradients(indices)
        if not self._are_usual(used, gradients):
            examined = list(map(self._ready_for_sum, used, gradients))
            self._note_if_usual(used, gradients, examined)
            used = [
                index
                for index, gradient in zip(used, examined, strict=True)
                if gradient is not None
            ]
            gradients = [gradient for gradient in examined if gradient is not None]
        self._taken = gradients
        addresses = dict(zip(used, map(Tensor.data_ptr, gradients), strict=True))
        return list(map(addresses.get, indices))

    def set_gradients(self, indices: list[int], totals: list[Any]) -> None:
        """`totals` are tensors, or on a GPU their addresses."""
        self._release()
        parameters = [self.snapshot.tensors[index] for index in indices]
        is_on_host = self.sum_device == _HOST
        flat, self._totals = self._totals, None
        if not is_on_host:
            totals = _tensors_in(flat, totals, parameters)
        # torch.save refuses a storage that is seen as several types.
        shared_type = max(totals, key=Tensor.numel).dtype if totals else None
        for parameter, total in zip(parameters, totals, strict=True):
            # Without overlap each gradient has its own storage, which a script may resize or keep.
            may_share = self._overlap and (is_on_host or total.dtype == shared_type)
            must_copy = not may_share or parameter.is_cpu != is_on_host
            parameter.grad = _laid_out_like(parameter, total, must_copy=must_copy)

    def keep_gradients(self, indices: list[int], unused_get_zeros: bool) -> list[int]:
        tensors = self.snapshot.tensors
        used, gradients = self._remove_gradients(indices)
        # If the program holds a gradient too, its storage now has two users.
        gradients = list(map(Tensor.detach, gradients))
        if not (self._are_usual(used, gradients) and are_only_users_of_storage(gradients)):
            examined = list(map(self._ready_to_keep, used, gradients))
            self._note_if_usual(used, gradients, examined)
            gradients = examined
        for index, gradient in zip(used, gradients, strict=True):
            tensors[index].grad = gradient
        for index in set(indices).difference(used) if unused_get_zeros else ():
            if tensors[index].requires_grad:
                tensors[index].grad = torch.zeros_like(tensors[index])
        addresses = dict(zip(used, map(Tensor.data_ptr, gradients), strict=True))
        return [addresses.get(index, 0) for index in indices]

    def drop_gradients(self, indices: list[int]) -> None:
        self._release()
        tensors = self.snapshot.tensors
        for index in indices:
            tensors[index].grad = None

    def _remove_gradients(self, indices: list[int]) -> tuple[list[int], list[Tensor]]:
        """Clears each `grad`. Returns the indices of the parameters that had one, and those."""
        tensors = self.snapshot.tensors
        used, gradients = [], []
        for index in indices:
            if (gradient := tensors[index].grad) is not None:
                tensors[index].grad = None
                used.append(index)
                gradients.append(gradient)
        return used, gradients

    def _are_usual(self, indices: list[int], gradients: list[Tensor]) -> bool:
        usual = self._usual
        return (
            usual is not None
            and (usual.snapshot, usual.sum_device, usual.indices)
            == (self.snapshot, self.sum_device, indices)
            and usual.has_same_layout(*gradients)
            and _are_aligned(gradients)
        )

    def _note_if_usual(
        self, indices: list[int], gradients: list[Tensor], examined: Sequence[Tensor | None]
    ) -> None:
        self._usual = None
        if all(map(operator.is_, gradients, examined)):
            self._usual = _UsualGradients(
                self.snapshot, self.sum_device, indices, layout_test(gradients)
            )

    def _ready_for_sum(self, index: int, gradient: Tensor) -> Tensor | None:
        """Returns the gradient if the sum can read its memory, and otherwise a dense copy."""
        parameter, form = self.snapshot.tensors[index], self.snapshot.forms[index]
        if _is_ready_for_sum(gradient, form, self.sum_device):
            return gradient
        # The driver refuses a parameter that has been converted or resized.
        return self._dense(index, gradient) if (parameter.dtype, parameter.shape) == form else None

    def _ready_to_keep(self, index: int, gradient: Tensor) -> Tensor:
        """Returns the gradient if it is like one that a sum would leave, and otherwise a copy."""
        parameter = self.snapshot.tensors[index]
        if (
            _is_ordinary(gradient)
            and (gradient.dtype, gradient.shape) == self.snapshot.forms[index]
            and gradient.stride() == parameter.stride()
            and _owns_its_memory(gradient)
        ):
            return gradient
        return _laid_out_like(parameter, self._dense(index, gradient), must_copy=True)

    def _dense(self, index: int, gradient: Tensor) -> Tensor:
        dense = _dense_on(self.sum_device, gradient)
        if (dense.dtype, dense.shape) != self.snapshot.forms[index]:
            raise bad_input(
                f"the gradient of {self.snapshot.name_of(index)!r} is {dense.dtype}"
                f" {list(dense.shape)}; give it the type and shape of the parameter"
            )
        return dense

    def _release(self) -> None:
        self._unhook()
        self._taken, self._offered = [], []

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def stream_on(sum_device: torch.device) -> int:
    return 0 if sum_device == _HOST else int(torch.cuda.current_stream(sum_device).cuda_stream)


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
    if gradient is None:
        return
    if not _is_ready_for_sum(gradient, form, sum_device):
        if (gradient.dtype, gradient.shape) != form or not _tensors.is_plain(gradient):
            return
        gradient = _dense_on(sum_device, gradient)
    if gradient.is_cuda:
        # An alias keeps the memory even if the program assigns to the gradient's `data`.
        offered.append(gradient.detach())
    offer(gradient.data_ptr(), stream_on(sum_device))


def _is_ordinary(gradient: Tensor) -> bool:
    return type(gradient) is Tensor and gradient.layout is torch.strided and not gradient.is_neg()


def _is_ready_for_sum(
    gradient: Tensor, form: tuple[torch.dtype, torch.Size], sum_device: torch.device
) -> bool:
    """A quick test for the usual gradient, whose memory the sum can read as it is."""
    return (
        _is_ordinary(gradient)
        and (gradient.dtype, gradient.shape) == form
        and gradient.is_contiguous()
        and gradient.device == sum_device
        and not gradient.requires_grad
        and _are_aligned([gradient])
    )


def _are_aligned(gradients: list[Tensor]) -> bool:
    """Whether each starts where PyTorch's allocator starts a block. Freed memory does not."""
    addresses = list(map(Tensor.data_ptr, gradients))
    are_multiples = functools.reduce(operator.or_, addresses, 0) % _ALIGNMENT_BYTES == 0
    return are_multiples and all(addresses) and not any(map(Tensor.storage_offset, gradients))


def _owns_its_memory(tensor: Tensor) -> bool:
    """Whether it fills a block from PyTorch's allocator, which no other tensor uses."""
    storage = tensor.untyped_storage()
    return is_only_tensor_of(storage) and storage.resizable() and storage.nbytes() == tensor.nbytes


def _dense_on(sum_device: torch.device, gradient: Tensor) -> Tensor:
    dense: Tensor = _tensors.readable(gradient.to(sum_device), "a gradient")
    return dense


def _tensors_in(flat: Any, addresses: list[int], parameters: list[Tensor]) -> list[Tensor]:
    """Makes a tensor at each address in `flat`. Views would not allow `detach_()`."""
    storage, start = flat.untyped_storage(), flat.data_ptr()
    return [
        flat.new_empty(0, dtype=like.dtype).set_(
            storage, (address - start) // like.dtype.itemsize, like.shape
        )
        for address, like in zip(addresses, parameters, strict=True)
    ]


def _laid_out_like(parameter: Tensor, values: Tensor, *, must_copy: bool) -> Tensor:
    """Fused optimizers need a gradient to have its parameter's strides. `values` are contiguous."""
    if not parameter.is_contiguous():
        return torch.empty_like(parameter).copy_(values)
    gradient = values.to(parameter.device, copy=True) if must_copy else values
    # A contiguous tensor may have any stride in a dimension of length 1.
    if gradient.stride() != parameter.stride():
        gradient.as_strided_(parameter.shape, parameter.stride())
    return gradient
