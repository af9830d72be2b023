"""Lightning's collectives as ours, so that they are checked and name a rank that is late."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from distinit import _log
from distinit._collectives import allgather, allgather_object, barrier, broadcast_object
from distinit._core import Context
from distinit._errors import bad_input
from distinit.torch._training import unsupported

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
        self.is_in_micro_batch = False

    def require_outside_micro_batch(self, call: str) -> None:
        if self.is_in_micro_batch:
            raise unsupported(
                f"{call} inside a step",
                "ranks run different numbers of micro-batches; call it in another hook. Note that"
                " trainer.log_dir broadcasts",
            )

    def barrier(self, name: str) -> None:
        self.require_outside_micro_batch("barrier")
        barrier(self._dist, name=name)

    def broadcast(self, value: Any, root: int) -> Any:
        self.require_outside_micro_batch("broadcast")
        return broadcast_object(self._dist, value, root, name="Lightning")

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return allgather(self._dist, tensor.detach()[None], name="Lightning")

    def reduce(self, tensor: torch.Tensor, op: Any) -> torch.Tensor:
        self.require_outside_micro_batch("reduce")
        name = "sum" if op is None else str(getattr(op, "name", op)).lower()
        if name not in _OPERATORS:
            raise bad_input(f"reduce_op cannot be {op!r}; use one of {', '.join(_OPERATORS)}")
        values = self.all_gather(tensor)
        if name not in ("mean", "avg"):
            return functools.reduce(_OPERATORS[name], values)
        # Adding equal values and dividing again would round.
        if ((values == values[0]) | (values.isnan() & values[0].isnan())).all():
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
