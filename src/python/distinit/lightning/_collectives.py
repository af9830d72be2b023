"""Lightning's collectives as ours, so that they are checked and name a rank that is late."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from distinit import _log
from distinit._collectives import allgather, allgather_object, barrier, broadcast_object
from distinit._core import Context, Group
from distinit._errors import bad_input
from distinit.torch._training import require_outside_micro_batch

_OPERATORS = {
    "sum": torch.add,
    "mean": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
_REMEDY = "log it from the step, use a torchmetrics.Metric, or pass shard_evaluation=False"


class Collectives:
    def __init__(self, dist: Context) -> None:
        self._dist = dist
        self._warnings: set[str] = set()

    def barrier(self, name: str) -> None:
        require_outside_micro_batch("barrier")
        barrier(self._dist, name=name)

    def broadcast(self, value: Any, root: int) -> Any:
        require_outside_micro_batch("broadcast, which trainer.log_dir calls too,")
        return broadcast_object(self._dist, value, root, name="Lightning")

    def decide(self, decision: bool, *, needs_all: bool) -> bool:
        require_outside_micro_batch("reduce_boolean_decision")
        return (all if needs_all else any)(
            allgather_object(self._dist, bool(decision), name="vote")
        )

    def all_gather(self, group: Group, tensor: torch.Tensor, *, is_share: bool) -> torch.Tensor:
        """`is_share` says that the ranks have just evaluated different batches."""
        if len(set(allgather_object(group, tensor.shape, name="all_gather"))) > 1:
            raise bad_input(
                f"all_gather got the shape {list(tensor.shape)} here, and another elsewhere, since"
                f" no rank's share of the batches is padded; {_REMEDY}"
            )
        values = _stacked(group, tensor)
        if is_share and not _are_equal(values):
            self.warn(
                "all_gather joins the ranks' shares of an evaluation, whose order and sizes depend"
                f" on their number; {_REMEDY}"
            )
        return values

    def reduce(self, group: Group, tensor: torch.Tensor, op: Any) -> torch.Tensor:
        require_outside_micro_batch("reduce")
        name = "sum" if op is None else str(getattr(op, "name", op)).lower()
        if name not in _OPERATORS:
            raise bad_input(f"reduce_op cannot be {op!r}; use one of {', '.join(_OPERATORS)}")
        values = _stacked(group, tensor)
        if name not in ("mean", "avg"):
            return functools.reduce(_OPERATORS[name], values)
        # Adding equal values and dividing again would round.
        if _are_equal(values):
            return values[0]
        self.warn(
            "a value that differs between ranks is averaged over them, as with sync_dist=True, so"
            f" the result depends on their number; {_REMEDY}"
        )
        return functools.reduce(torch.add, values) / len(values)

    def compare(self, metrics: Mapping[str, torch.Tensor]) -> None:
        own = {name: repr(value.tolist()) for name, value in metrics.items()}
        everyones = allgather_object(self._dist, own, name="metrics")
        for name, value in own.items():
            if any(theirs.get(name, value) != value for theirs in everyones):
                self.warn(
                    f"the metric {name!r} differs between ranks, since each has seen only its own"
                    f" batches; {_REMEDY}"
                )

    def warn(self, message: str) -> None:
        """Once, on rank 0."""
        if self._dist.rank == 0 and message not in self._warnings:
            self._warnings.add(message)
            _log.warn(message)


def _stacked(group: Group, tensor: torch.Tensor) -> torch.Tensor:
    return allgather(group, tensor.detach()[None], name="Lightning")


def _are_equal(values: torch.Tensor) -> bool:
    return bool(((values == values[0]) | (values.isnan() & values[0].isnan())).all())
