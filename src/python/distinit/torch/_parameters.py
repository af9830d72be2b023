"""A module's parameters as they are at each step, and the sums of their gradients."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from distinit import _tensors
from distinit._audit import fingerprint
from distinit._core import Group
from distinit._errors import bad_input, printable
from distinit.torch._reducer import Reducer

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class _Entry:
    """One parameter during one step."""

    name: str
    tensor: torch.nn.Parameter
    dtype: torch.dtype
    shape: torch.Size
    is_new: bool
    is_summed: bool
    was_trainable: bool
    began_trainable: bool
    is_trainable: bool
    is_used: bool = False

    def is_unchanged(self) -> bool:
        return (self.dtype, self.shape) == (self.tensor.dtype, self.tensor.shape)


class Parameters:
    """Making one is collective."""

    def __init__(
        self, group: Group, module: torch.nn.Module, leaves: int, name: str, *, overlap: bool
    ) -> None:
        self._group = group
        self._module = module
        self._entries: list[_Entry] = []
        self._summed: list[_Entry] = []
        self._frozen_gradients: dict[str, tuple[weakref.ref[torch.Tensor], int] | None] = {}

        self._read_module()
        # They may be left from an earlier sum, and an optimizer would apply them for ever.
        for entry in self._entries:
            if not entry.is_summed:
                entry.tensor.grad = None
        self._reducer = Reducer(group, leaves, name, overlap=overlap)
        self._reducer.choose_device([entry.tensor for entry in self._summed])

    def begin(self) -> None:
        self._read_module()
        self.drop_gradients()
        self._frozen_gradients = {
            entry.name: _version_of(entry.tensor.grad)
            for entry in self._entries
            if not entry.is_summed
        }
        self._reducer.begin([entry.tensor for entry in self._summed])

    def begin_leaf(self, leaf: int) -> None:
        self._reducer.begin_leaf(leaf)

    def end_leaf(self, leaf: int) -> None:
        self._reducer.end_leaf(leaf, [_take_gradient(entry) for entry in self._summed])

    def report(self) -> tuple[str, list[tuple[Any, ...]]]:
        """The last two arguments of `GradientCheck.settle`. A job of one compares no values."""
        tensors = [entry.tensor for entry in self._entries] if self._group.size > 1 else []
        samples = _first_values(tensors)
        rows = []
        for index, entry in enumerate(self._entries):
            entry.is_trainable = entry.tensor.requires_grad
            has_digest = entry.is_new and index in samples
            rows.append(
                (
                    printable(entry.name),
                    f"{entry.dtype} {list(entry.shape)}",
                    samples.get(index, 0.0),
                    entry.is_new,
                    int(fingerprint(entry.tensor)[16:], 16) if has_digest else 0,
                    entry.is_summed,
                    entry.was_trainable,
                    entry.began_trainable,
                    entry.is_trainable,
                    entry.is_used if entry.is_summed else self._got_a_gradient(entry),
                )
            )
        return printable(self._first_change()), rows

    def finish(self, gets_total: list[bool]) -> None:
        """Collective."""
        wanted = {entry.name for entry, gets in zip(self._entries, gets_total, strict=True) if gets}
        for entry, total in zip(self._summed, self._reducer.finish(), strict=True):
            if entry.name in wanted:
                entry.tensor.grad = _laid_out_like(entry.tensor, total)
        for entry in self._entries:
            entry.is_new = False

    def abandon(self) -> None:
        self._reducer.abandon()

    def drop_gradients(self) -> None:
        for entry in self._summed:
            entry.tensor.grad = None

    def _read_module(self) -> None:
        before = {id(entry.tensor): entry for entry in self._entries}
        self._entries = [
            _entry_of(name, tensor, before.pop(id(tensor), None))
            for name, tensor in self._module.named_parameters()
        ]
        self._summed = [entry for entry in self._entries if entry.is_summed]
        # An optimizer that still holds a removed parameter would apply its last gradient for ever.
        for entry in before.values():
            if entry.is_summed:
                entry.tensor.grad = None

    def _first_change(self) -> str:
        """The name of a trained parameter that is not as it was when the step began."""
        missing = {id(entry.tensor): entry for entry in self._entries}
        for name, tensor in self._module.named_parameters():
            entry = missing.pop(id(tensor), None)
            if (
                tensor.requires_grad
                if entry is None
                else entry.is_summed and not entry.is_unchanged()
            ):
                return str(name)
        return next((entry.name for entry in missing.values() if entry.is_summed), "")

    def _got_a_gradient(self, entry: _Entry) -> bool:
        gradient, before = entry.tensor.grad, self._frozen_gradients[entry.name]
        if gradient is None:
            return False
        return before is None or before[0]() is not gradient or before[1] != gradient._version


def _entry_of(name: str, tensor: torch.nn.Parameter, before: _Entry | None) -> _Entry:
    is_trainable = tensor.requires_grad
    was_summed = before is not None and before.is_summed
    # One that is frozen later stays in the sum, since the loop's body may unfreeze it.
    is_summed = is_trainable or was_summed
    if is_summed and not was_summed:
        _tensors.require_values(tensor, f"parameter {name!r}")
    if is_summed and tensor.dtype not in _SUMMABLE:
        raise bad_input(
            f"cannot sum the gradient of {name!r}, which is {tensor.dtype}; use float16, bfloat16,"
            " float32 or float64"
        )
    return _Entry(
        name,
        tensor,
        dtype=tensor.dtype,
        shape=tensor.shape,
        is_new=before is None or before.is_new or before.shape != tensor.shape,
        is_summed=is_summed,
        was_trainable=is_trainable if before is None else before.is_trainable,
        began_trainable=is_trainable,
        is_trainable=is_trainable,
    )


def _take_gradient(entry: _Entry) -> torch.Tensor | None:
    """Leaves none behind, so that autograd moves the next one in and adds nothing."""
    gradient, entry.tensor.grad = entry.tensor.grad, None
    if gradient is None or not entry.is_unchanged():
        return None
    entry.is_used = True
    return gradient


def _version_of(gradient: torch.Tensor | None) -> tuple[weakref.ref[torch.Tensor], int] | None:
    return None if gradient is None else (weakref.ref(gradient), gradient._version)


def _first_values(tensors: list[torch.nn.Parameter]) -> dict[int, float]:
    """By index, of those that have a plain first value, with one copy from each device."""
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.dtype in _SUMMABLE and _tensors.is_plain(tensor):
            alike[tensor.device, tensor.dtype].append(index)
    values: dict[int, float] = {}
    with torch.no_grad():
        for indices in alike.values():
            firsts = torch.stack([tensors[index].as_strided((), ()) for index in indices])
            values.update(zip(indices, firsts.tolist(), strict=True))
    return values


def _laid_out_like(parameter: torch.nn.Parameter, values: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need that of a gradient."""
    if parameter.is_contiguous():
        return values.to(parameter.device)
    return torch.empty_like(parameter).copy_(values)
