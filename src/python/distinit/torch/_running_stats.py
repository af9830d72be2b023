"""The running statistics of BatchNorm and InstanceNorm, as if one rank had seen every leaf.

Each leaf starts from the step's first values. What it adds to them does not depend on its rank, and
all ranks fold these changes in the order of the leaves.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from distinit._collectives import allgather
from distinit._core import Group


def has_running_stats(layer: torch.nn.Module) -> bool:
    return (
        isinstance(layer, _NormBase)
        and layer.track_running_stats
        and layer.running_mean is not None
        and not torch.nn.parameter.is_lazy(layer.running_mean)
    )


class RunningStats:
    """Of one step."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._layers = [layer for layer in module.modules() if has_running_stats(layer)]
        self._first = [tensor.clone() for tensor in self._tensors()]
        self._rows: list[torch.Tensor] = []
        self._uncounted_calls = [0] * len(self._layers)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """InstanceNorm does not count its batches."""
        with contextlib.ExitStack() as undo:
            for index, layer in enumerate(self._layers):
                if not isinstance(layer, _BatchNorm):
                    hook = layer.register_forward_pre_hook(functools.partial(self._count, index))
                    undo.callback(hook.remove)
            yield

    def end_leaf(self) -> None:
        if not self._layers:
            return
        calls, self._uncounted_calls = self._uncounted_calls, [0] * len(self._layers)
        row = _flat(self._tensors())
        self._rows.append(torch.cat([row, row.new_tensor(calls)]))
        torch._foreach_copy_(self._tensors(), self._first)

    def finish(self, group: Group, name: str) -> None:
        """Collective, if there are such layers."""
        if not self._layers:
            return
        count = len(self._layers)
        first = _flat(self._first).cpu()
        own = (
            torch.stack(self._rows).cpu() if self._rows else first.new_empty(0, len(first) + count)
        )
        rows = allgather(group, own, name=f"{name}, running statistics")
        changes = (rows[:, :-count] - first).masked_fill_(rows[:, :-count] == first, 0)
        counted = changes[:, -count:]
        calls = (counted + rows[:, -count:]).long().tolist()

        batches = first[-count:].long().tolist()
        weights = [
            _weights(layer, batches[index], [row[index] for row in calls])
            for index, layer in enumerate(self._layers)
        ]
        widths = torch.tensor([2 * layer.running_mean.numel() for layer in self._layers])
        terms = changes[:, :-count] * first.new_tensor(weights).T.repeat_interleave(widths, dim=1)
        # One row after another, since sum() chooses its order by the shape and the CPU.
        total = functools.reduce(torch.add, terms, first[:-count])
        values = torch.cat([total, first[-count:] + counted.sum(0)]).to(self._first[0].device)

        tensors = self._tensors()
        parts = values.split([tensor.numel() for tensor in tensors])
        shaped = [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]
        torch._foreach_copy_(tensors, shaped)

    def _tensors(self) -> list[torch.Tensor]:
        stats = [part for layer in self._layers for part in (layer.running_mean, layer.running_var)]
        # Like the layers' own updates, these must not spoil a graph that autograd has retained.
        return [part.data for part in stats + [layer.num_batches_tracked for layer in self._layers]]

    def _count(self, index: int, layer: torch.nn.Module, _inputs: Any) -> None:
        self._uncounted_calls[index] += layer.training


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    place = tensors[0].device
    return torch.cat([tensor.to(place, torch.float64).view(-1) for tensor in tensors])


def _weights(layer: torch.nn.Module, batches: int, calls: list[int]) -> list[float]:
    """How much of each leaf's change is left once the later leaves have run."""
    if layer.momentum is None:
        # The plain average of all batches so far.
        return [(batches + own) / max(batches + sum(calls), 1) for own in calls]
    weights, weight = [], 1.0
    for own in reversed(calls):
        weights.append(weight)
        for _ in range(own):
            weight *= 1 - layer.momentum
    return weights[::-1]
