"""Brings tensors to the operations, and their results back into autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distinit import _tensors
from distinit.horovod._basics import missing
from distinit.horovod._negotiation import Handle
from distinit.horovod._process_sets import bad_value

refuse_sparse = missing(
    "sparse tensors", "pass to_dense(), or give the optimizer sparse_as_dense=True"
)


def plain(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same memory. As in Horovod, autograd does not see writes to it."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise bad_value(f"this {type(tensor).__name__} is no tensor; pass torch.tensor(value)")
        if tensor.layout != torch.strided:
            refuse_sparse()
        _tensors.require_values(tensor, "the tensor")
    return [tensor.data for tensor in tensors]


def differentiable(
    tensors: Sequence[Tensor],
    start: Callable[[Sequence[Tensor]], Handle[Any]],
    backward: Callable[[list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """`start`'s handle gives a result for each tensor, and `backward` a gradient."""
    return list(_Collective.apply(start, backward, *tensors))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Any, backward: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients_for = backward
        # A view could not be changed in place afterwards.
        return tuple(result.data for result in start(tensors).wait())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients_for(plain(gradients))
