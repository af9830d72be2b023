"""A module's parameters as they are at each step, and the sums of their gradients."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from distinit import _core, _tensors
from distinit._audit import fingerprint
from distinit._core import Context
from distinit._errors import bad_input, printable
from distinit._sums import Device, TreeSum, exact_sum
from distinit.torch._rank import device

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class _Entry:
    """One parameter during one step."""

    name: str
    tensor: torch.nn.Parameter
    form: tuple[torch.dtype, torch.Size]
    is_new: bool
    is_summed: bool
    was_trainable: bool
    began_trainable: bool
    is_trainable: bool
    is_used: bool = False

    def is_unchanged(self) -> bool:
        return self.form == (self.tensor.dtype, self.tensor.shape)


class Parameters:
    """Making one is collective."""

    def __init__(self, dist: Context, module: torch.nn.Module, leaves: int, name: str) -> None:
        self._dist = dist
        self._module = module
        self._leaves = leaves
        self._name = name
        self._entries: list[_Entry] = []
        self._groups: list[tuple[list[_Entry], TreeSum]] = []
        self._sums: dict[tuple[torch.dtype, tuple[int, ...]], TreeSum] = {}
        self._idle_gradients: dict[str, tuple[weakref.ref[torch.Tensor], int] | None] = {}

        self._read_module()
        # They may be left from an earlier sum, and an optimizer would apply them for ever.
        for entry in self._entries:
            if not entry.is_summed:
                entry.tensor.grad = None
        trained = [entry.tensor for entry in self._entries if entry.is_summed]
        self._route = _agree_on_route(dist, trained, name)
        self._place = device(dist) if self._route == "cuda" else torch.device("cpu")
        self._make_groups()

    def begin(self) -> None:
        self._read_module()
        self._make_groups()
        self.drop_gradients()
        self._idle_gradients = {
            entry.name: _stamp_of(entry.tensor.grad)
            for entry in self._entries
            if not entry.is_summed
        }

    def add(self, leaf: int) -> None:
        for members, total in self._groups:
            total.add(leaf, [self._take_gradient(entry) for entry in members])

    def report(self) -> tuple[str, list[tuple[Any, ...]]]:
        """The last two arguments of `GradientCheck.settle`. A job of one compares no values."""
        tensors = [entry.tensor for entry in self._entries] if self._dist.size > 1 else []
        samples = _first_values(tensors)
        rows = []
        for index, entry in enumerate(self._entries):
            entry.is_trainable = entry.tensor.requires_grad
            has_digest = entry.is_new and index in samples
            rows.append(
                (
                    printable(entry.name),
                    f"{entry.form[0]} {list(entry.form[1])}",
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
        for members, total in self._groups:
            totals = [
                torch.empty(entry.form[1], dtype=entry.form[0], device=self._place)
                for entry in members
            ]
            for entry, values in zip(members, total.finish(totals), strict=True):
                if entry.name in wanted:
                    entry.tensor.grad = _laid_out_like(entry.tensor, values)
        for entry in self._entries:
            entry.is_new = False

    def drop_gradients(self) -> None:
        for entry in self._entries:
            if entry.is_summed:
                entry.tensor.grad = None

    def _read_module(self) -> None:
        before = {id(entry.tensor): entry for entry in self._entries}
        self._entries = [
            _entry_of(name, tensor, before.pop(id(tensor), None))
            for name, tensor in self._module.named_parameters()
        ]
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

    def _make_groups(self) -> None:
        """Each type is one sum, which lasts as long as its sizes do."""
        by_type = defaultdict(list)
        for entry in self._entries:
            if entry.is_summed:
                by_type[entry.form[0]].append(entry)
        earlier, self._sums, self._groups = self._sums, {}, []
        for dtype, members in by_type.items():
            sizes = tuple(entry.form[1].numel() for entry in members)
            total = earlier.get((dtype, sizes)) or TreeSum(
                self._dist, self._leaves, sizes, dtype, device=self._route, name=self._name
            )
            total.reset()
            self._sums[dtype, sizes] = total
            self._groups.append((members, total))

    def _take_gradient(self, entry: _Entry) -> torch.Tensor | None:
        """Leaves none behind, so that autograd moves the next one in and adds nothing."""
        gradient, entry.tensor.grad = entry.tensor.grad, None
        if gradient is None or not entry.is_unchanged():
            return None
        entry.is_used = True
        return gradient.to(self._place)

    def _got_a_gradient(self, entry: _Entry) -> bool:
        gradient, stamp = entry.tensor.grad, self._idle_gradients[entry.name]
        if gradient is None:
            return False
        return stamp is None or stamp[0]() is not gradient or stamp[1] != gradient._version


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
        form=(tensor.dtype, tensor.shape),
        is_new=before is None or before.is_new or before.form[1] != tensor.shape,
        is_summed=is_summed,
        was_trainable=is_trainable if before is None else before.is_trainable,
        began_trainable=is_trainable,
        is_trainable=is_trainable,
    )


def _stamp_of(gradient: torch.Tensor | None) -> tuple[weakref.ref[torch.Tensor], int] | None:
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


def _agree_on_route(dist: Context, parameters: list[torch.nn.Parameter], name: str) -> Device:
    """On the GPUs if every rank that has one keeps all its parameters there; else on the hosts."""
    place = device(dist)
    can = not dist.gpus or (
        place.type == "cuda" and all(parameter.device == place for parameter in parameters)
    )
    objections = exact_sum(dist, not (can and _core.built_with_cuda()), name=name)
    gpu_ranks = exact_sum(dist, bool(dist.gpus), name=name)
    return "cuda" if gpu_ranks and not objections else "cpu"
