"""Connects PyTorch's tensors and autograd with the framework-neutral Horovod operations."""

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
    """Checks the tensors, and returns aliases whose writes autograd does not see, as in Horovod."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise bad_value(
                f"this {type(tensor).__name__} is not a tensor; pass torch.tensor(value)"
            )
        if tensor.layout != torch.strided:
            refuse_sparse()
        _tensors.require_values(tensor, "the tensor")
    return [tensor.data for tensor in tensors]


def differentiable(
    tensors: Sequence[Tensor],
    start: Callable[[Sequence[Tensor]], Handle[Any]],
    backward: Callable[[list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """Runs a collective as one node of autograd's graph.

    `start` begins the collective, whose handle gives one result for each tensor. `backward` maps
    the gradients of those results to the gradients of the tensors.
    """
    return list(_Collective.apply(start, backward, *tensors))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Any, backward: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients_for = backward
        # Autograd would forbid in-place changes to a result that is a view, which `data` is not.
        return tuple(result.data for result in start(tensors).wait())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients_for(plain(gradients))
