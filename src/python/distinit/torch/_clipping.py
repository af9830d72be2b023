"""Clips gradients by a norm that does not depend on how they are sharded.

Each element is scaled by a power of two that follows from its tensor's largest magnitude, and its
square is truncated to an integer. Integers add exactly in any order, on any device. The truncation
loses less than 2^-40 of the tensor's largest square for each element. Results depend on these
steps, so they may not change.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from distinit import _core, _shards, _tensors
from distinit._core import Group
from distinit._errors import bad_input
from distinit._reductions import allreduce
from distinit._sharing import errors_shared
from distinit._sums import exact_sum

# A scaled element is below 2^21, so the squares of 2^20 elements fit into an int64.
_SCALED_BITS = 21
_PIECE_ELEMENTS = 1 << 20
_NAME = "the norm of sharded gradients"


def clip_grad_norm_(dist: Group, parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients so that their 2-norm is at most `max_norm`, and returns the old norm.

    It is collective if FSDP2 has sharded any of them over `dist`. The bits are the same on any
    number of ranks, and for the same gradients without sharding.
    """
    with errors_shared(dist):
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not float(max_norm) >= 0:
            raise bad_input(f"max_norm cannot be {max_norm}; use a number from 0 up")
        require_outside_micro_batch(listed)
        gradients = [parameter.grad for parameter in listed if parameter.grad is not None]
        norm = total_norm(dist, gradients)
    scale_down(gradients, max_norm, norm)
    return norm


def require_outside_micro_batch(parameters: Sequence[Tensor]) -> None:
    if _core.is_in_micro_batch() and any(map(_shards.is_sharded, parameters)):
        raise bad_input(
            "the gradients of a sharded model leave their rank during the backward pass, so they"
            " cannot be clipped inside a micro-batch; clip after the loop over micro-batches"
        )


@torch.no_grad()
def total_norm(group: Group, tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of all tensors. Those that are not sharded must be the same on all ranks."""
    sharded = [tensor for tensor in tensors if _shards.is_sharded(tensor)]
    if sharded and (ranks := _shards.job_ranks_of(sharded[0])) != _core.job_ranks_of(group):
        raise bad_input(f"the gradients are sharded over the ranks {ranks}; pass their group")
    parts = [
        _tensors.readable(_shards.local_part(tensor), "a gradient").view(-1) for tensor in tensors
    ]
    largest = torch.tensor(_largest_magnitudes(parts), dtype=torch.float64, device="cpu")
    if sharded:
        largest = allreduce(group, largest, "max", name=_NAME)

    if largest.isfinite().all():
        # Of a tensor that all ranks hold, only one rank's copy counts.
        counted = [
            (part, magnitude)
            for tensor, part, magnitude in zip(tensors, parts, largest.tolist(), strict=True)
            if not sharded or group.rank == 0 or _shards.is_sharded(tensor)
        ]
        terms = _squares_of(counted)
        norm = math.sqrt(exact_sum(group, terms, name=_NAME) if sharded else math.fsum(terms))
    else:
        norm = largest.sum().item()
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    device = tensors[0].device if tensors else "cpu"
    return torch.tensor(norm, dtype=torch.float64 if is_double else torch.float32, device=device)


@torch.no_grad()
def scale_down(gradients: Sequence[Tensor], max_norm: float, norm: Tensor) -> None:
    """Multiplies by the factor that PyTorch's clipping has."""
    factor = torch.clamp(float(max_norm) / (norm.cpu() + 1e-6), max=1.0).item()
    if factor != 1:
        for gradient in gradients:
            _shards.local_part(gradient).mul_(factor)


def _largest_magnitudes(parts: Sequence[Tensor]) -> list[float]:
    """NaN for a part that holds one, and 0 for an empty part."""
    extremes = [torch.stack(part.aminmax()) if len(part) else part.new_zeros(2) for part in parts]
    return _as_list([pair.abs().max().double() for pair in extremes])


def _squares_of(parts: Sequence[tuple[Tensor, float]]) -> list[float]:
    """Doubles whose exact sum is that of the truncated squares. Each part has its largest value."""
    sums, units = [], []
    for part, largest in parts:
        dtype = torch.promote_types(part.dtype, torch.float32)
        # The unit is bounded below, so that its inverse is finite.
        smallest_exponent = math.frexp(torch.finfo(dtype).tiny)[1]
        unit = 2.0 ** max(math.frexp(largest)[1] - _SCALED_BITS, smallest_exponent)
        for piece in part.split(_PIECE_ELEMENTS):
            sums.append(piece.to(dtype).mul(1 / unit).square_().long().sum())
            units.append(unit)
    # A double holds either half of an int64 exactly.
    return [
        half * unit * unit
        for total, unit in zip(_as_list(sums), units, strict=True)
        for half in (total & 0xFFFFFFFF, total >> 32 << 32)
    ]


def _as_list(scalars: Sequence[Tensor]) -> list[Any]:
    """Reads all scalars with one wait for the GPU."""
    if not scalars:
        return []
    return list(torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist())
