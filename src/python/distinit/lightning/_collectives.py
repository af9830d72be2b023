"""The strategy's gather and reductions, refused if the result depends on the number of ranks."""

import functools
import sys
from typing import Any

import torch

from distinit import _core, _strict
from distinit._collectives import allgather, allgather_object
from distinit._core import Context, Group
from distinit._errors import bad_input
from distinit.torch._micro_batch import check_collective

_OPERATORS = {
    "sum": torch.add,
    "mean": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
LOGGING_ADVICE = "log it from the step, use a torchmetrics.Metric, or pass shard_evaluation=False"
RANK_ZERO_ONLY_ADVICE = (
    "For a value that is meant to differ, such as a time, log with rank_zero_only=True"
)


def check_call(dist: Context, call: str) -> None:
    """Refuses a collective inside a micro-batch, unless every rank has exactly one."""
    # Lightning's handler may save a checkpoint before the micro-batch has been unwound.
    if sys.exc_info()[1] is not None:
        _core.leave_micro_batch()
    check_collective(dist, call)


def all_gather(group: Group, tensor: torch.Tensor, *, is_share: bool) -> torch.Tensor:
    """Stacks the ranks' tensors. `is_share` says that they have evaluated different batches."""
    if len(set(allgather_object(group, tensor.shape, name="all_gather"))) > 1:
        raise bad_input(
            f"all_gather got the shape {list(tensor.shape)} here, and another elsewhere, since"
            f" no rank's share of the batches is padded; {LOGGING_ADVICE}"
        )
    values = _stacked(group, tensor)
    if is_share and not _are_equal(values):
        _strict.refuse(
            group,
            "all_gather joins the ranks' shares of an evaluation, whose order and sizes depend"
            f" on their number; {LOGGING_ADVICE}",
            on_all_ranks=True,
        )
    return values


def reduce(group: Group, tensor: torch.Tensor, op: Any) -> torch.Tensor:
    name = "sum" if op is None else str(getattr(op, "name", op)).lower()
    if name not in _OPERATORS:
        raise bad_input(f"reduce_op cannot be {op!r}; use one of {', '.join(_OPERATORS)}")
    values = _stacked(group, tensor)
    is_mean = name in ("mean", "avg")
    # Adding equal values and dividing again would round.
    if is_mean and _are_equal(values):
        return values[0]
    # Inside a micro-batch, the ranks stand for the micro-batches, whose number is fixed.
    if not _core.is_in_micro_batch() and (is_mean or (name == "sum" and not _are_counts(values))):
        verb = "averaged" if is_mean else "summed"
        _strict.refuse(
            group,
            f"a value that each rank has computed for itself is {verb} over the ranks, as with"
            " sync_dist=True, so the result would depend on their number;"
            f" {LOGGING_ADVICE}. {RANK_ZERO_ONLY_ADVICE}",
            on_all_ranks=True,
        )
    total = functools.reduce(_OPERATORS[name], values)
    return total / len(values) if is_mean else total


def _stacked(group: Group, tensor: torch.Tensor) -> torch.Tensor:
    return allgather(group, tensor.detach()[None], name="Lightning")


def _are_counts(values: torch.Tensor) -> bool:
    """Whether the ranks' values surely have the same sum on any layout.

    Whole numbers add exactly. But equal ones may each be the total already, which a sum would
    multiply. An integer tensor is Lightning's own, such as a loader's length, since logged values
    are floats.
    """
    if len(values) == 1 or not values.is_floating_point() or not values.any():
        return True
    return not values.frac().any() and not _are_equal(values)


def _are_equal(values: torch.Tensor) -> bool:
    return bool(((values == values[0]) | (values.isnan() & values[0].isnan())).all())
