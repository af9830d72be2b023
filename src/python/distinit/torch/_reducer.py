"""Sums a list of parameters' gradients, in host memory or on GPUs."""

import functools

import torch
from torch.utils.hooks import RemovableHandle

from distinit import _core, _tensors
from distinit._core import Group
from distinit.torch._rank import device

_HOST = torch.device("cpu")


class Reducer:
    """A step calls the methods from `begin` on in their order, or `abandon` if it is left early.

    With overlap, it hooks the parameters during this rank's last leaf.
    """

    def __init__(self, group: Group, leaves: int, name: str, *, overlap: bool) -> None:
        self._core = _core.GradientReducer(group, leaves, overlap, name)
        self._dist = _core.context_of(group)
        self._overlap = overlap
        self._device = _HOST
        self._parameters: list[tuple[torch.Tensor, torch.dtype, torch.Size]] = []
        self._totals: torch.Tensor | None = None
        self._hooks: list[RemovableHandle] = []
        # Compiled autograd would otherwise trace it.
        self._hook = torch.compiler.disable(_offer)

    def choose_device(self, parameters: list[torch.nn.Parameter]) -> None:
        """Collective. The first time that it picks GPUs, it starts NCCL."""
        own, obstacle = device(self._dist), ""
        if own.type != "cuda":
            obstacle = "its PyTorch has no working CUDA"
        elif any(parameter.device != own for parameter in parameters):
            obstacle = "its parameters are not all on distinit.torch.device()"
        self._device = own if self._core.choose_gpus(obstacle) else _HOST

    def begin(self, parameters: list[torch.nn.Parameter]) -> None:
        self._unhook()
        self.choose_device(parameters)
        self._parameters = [(tensor, tensor.dtype, tensor.shape) for tensor in parameters]
        forms = [(str(item.dtype).removeprefix("torch."), list(item.shape)) for item in parameters]
        self._totals = None
        self._core.prepare(forms, self._allocate)
        self._core.begin(_stream_on(self._device))

    def begin_leaf(self, leaf: int) -> None:
        if not self._core.begin_leaf(leaf):
            return
        for index, (tensor, dtype, shape) in enumerate(self._parameters):
            if tensor.requires_grad and tensor.is_leaf and tensor.device == self._device:
                hook = functools.partial(self._hook, self._core, index, dtype, shape, self._device)
                self._hooks.append(tensor.register_post_accumulate_grad_hook(hook))

    def end_leaf(self, leaf: int, gradients: list[torch.Tensor | None]) -> None:
        self._unhook()
        dense = [None if item is None else _dense_on(self._device, item) for item in gradients]
        self._core.end_leaf(leaf, dense, _stream_on(self._device))

    def finish(self) -> list[torch.Tensor]:
        totals = self._core.finish()
        flat, self._totals = self._totals, None
        if flat is not None:
            totals = self._tensors_in(flat, totals)
        # The default is ordinary tensors, whose storage a program may resize or keep.
        return totals if self._overlap else [total.clone() for total in totals]

    def abandon(self) -> None:
        self._unhook()
        self._core.abandon()

    def _allocate(self, size: int) -> torch.Tensor:
        """The last memory of a step's `prepare` holds its totals."""
        self._totals = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._totals

    def _tensors_in(self, flat: torch.Tensor, addresses: list[int]) -> list[torch.Tensor]:
        """They share one storage, but are no views, which could not be detached in place."""
        storage, start = flat.untyped_storage(), flat.data_ptr()
        totals = [
            flat.new_empty(0, dtype=dtype).set_(storage, (address - start) // dtype.itemsize, shape)
            for address, (_, dtype, shape) in zip(addresses, self._parameters, strict=True)
        ]
        if not (self._overlap and totals):
            return totals
        # torch.save refuses a storage that is seen as several types.
        usual = max(totals, key=torch.Tensor.numel).dtype
        return [total if total.dtype == usual else total.clone() for total in totals]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _offer(
    reducer: _core.GradientReducer,
    index: int,
    dtype: torch.dtype,
    shape: torch.Size,
    place: torch.device,
    parameter: torch.Tensor,
) -> None:
    """Leaves any odd gradient to the end of the leaf, where an error reaches all ranks."""
    gradient = parameter.grad
    if gradient is None or (gradient.dtype, gradient.shape) != (dtype, shape):
        return
    if _tensors.is_plain(gradient):
        reducer.offer(index, _dense_on(place, gradient), _stream_on(place))


def _dense_on(place: torch.device, gradient: torch.Tensor) -> torch.Tensor:
    dense: torch.Tensor = _tensors.readable(gradient.to(place), "a gradient")
    return dense


def _stream_on(place: torch.device) -> int:
    return int(torch.cuda.current_stream(place).cuda_stream) if place.type == "cuda" else 0
