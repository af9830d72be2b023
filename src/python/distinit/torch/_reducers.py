"""Sums a list of parameters' gradients, in host memory or on GPUs.

A step calls the methods in their order here, and `abandon` if it is left before its end.
"""

import functools
from collections import defaultdict

import torch
from torch.utils.hooks import RemovableHandle

from distinit import _core, _tensors
from distinit._core import Group
from distinit._sums import TreeSum


class HostReducer:
    """With overlap, it hooks the parameters during this rank's last leaf."""

    def __init__(self, group: Group, leaves: int, name: str, *, overlap: bool) -> None:
        self._core = _core.GradientReducer(group, leaves, overlap, name)
        self._overlap = overlap
        self._parameters: list[tuple[torch.Tensor, torch.dtype, torch.Size]] = []
        self._hooks: list[RemovableHandle] = []
        # Compiled autograd would otherwise trace it.
        self._hook = torch.compiler.disable(_offer)

    def begin(self, parameters: list[torch.nn.Parameter]) -> None:
        self._unhook()
        self._parameters = [(tensor, tensor.dtype, tensor.shape) for tensor in parameters]
        self._core.prepare(
            [
                (str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
                for tensor in parameters
            ]
        )
        self._core.begin()

    def begin_leaf(self, leaf: int) -> None:
        if not self._core.begin_leaf(leaf):
            return
        for index, (tensor, dtype, shape) in enumerate(self._parameters):
            if tensor.requires_grad and tensor.is_leaf and tensor.is_cpu:
                hook = functools.partial(self._hook, self._core, index, dtype, shape)
                self._hooks.append(tensor.register_post_accumulate_grad_hook(hook))

    def end_leaf(self, leaf: int, gradients: list[torch.Tensor | None]) -> None:
        self._unhook()
        self._core.end_leaf(leaf, [None if item is None else _dense(item) for item in gradients])

    def finish(self) -> list[torch.Tensor]:
        totals = self._core.finish()
        # The default is ordinary tensors, whose storage a program may resize or keep.
        return totals if self._overlap else [total.clone() for total in totals]

    def abandon(self) -> None:
        self._unhook()
        self._core.abandon()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _offer(
    reducer: _core.GradientReducer,
    index: int,
    dtype: torch.dtype,
    shape: torch.Size,
    parameter: torch.Tensor,
) -> None:
    """Leaves any odd gradient to the end of the leaf, where an error reaches all ranks."""
    gradient = parameter.grad
    if gradient is None or (gradient.dtype, gradient.shape) != (dtype, shape):
        return
    if _tensors.is_plain(gradient):
        reducer.offer(index, _dense(gradient))


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    dense: torch.Tensor = _tensors.readable(gradient.cpu(), "a gradient")
    return dense


class DeviceReducer:
    """Each type is one sum, which lasts as long as its sizes do. It starts after the last leaf."""

    def __init__(self, group: Group, leaves: int, name: str, device: torch.device) -> None:
        self._make_sum = functools.partial(TreeSum, group, leaves, device="cuda", name=name)
        self._device = device
        self._forms: list[tuple[torch.dtype, torch.Size]] = []
        self._sums: dict[tuple[torch.dtype, tuple[int, ...]], TreeSum] = {}
        self._members: list[list[int]] = []

    def begin(self, parameters: list[torch.nn.Parameter]) -> None:
        self._forms = [(tensor.dtype, tensor.shape) for tensor in parameters]
        by_type = defaultdict(list)
        for index, tensor in enumerate(parameters):
            by_type[tensor.dtype].append(index)
        earlier, self._sums, self._members = self._sums, {}, list(by_type.values())
        for dtype, members in by_type.items():
            sizes = tuple(parameters[index].numel() for index in members)
            total = earlier.get((dtype, sizes)) or self._make_sum(sizes, dtype)
            total.reset()
            self._sums[dtype, sizes] = total

    def begin_leaf(self, leaf: int) -> None:
        pass

    def end_leaf(self, leaf: int, gradients: list[torch.Tensor | None]) -> None:
        moved = [None if item is None else item.to(self._device) for item in gradients]
        for members, total in zip(self._members, self._sums.values(), strict=True):
            total.add(leaf, [moved[index] for index in members])

    def finish(self) -> list[torch.Tensor]:
        totals = [
            torch.empty(shape, dtype=dtype, device=self._device) for dtype, shape in self._forms
        ]
        for members, total in zip(self._members, self._sums.values(), strict=True):
            total.finish([totals[index] for index in members])
        return totals

    def abandon(self) -> None:
        pass
