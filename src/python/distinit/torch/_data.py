"""Feeds a `DataLoader` from a `distinit.Sampler`. New programs use `StepLoader` instead."""

import weakref
from collections.abc import Iterator
from typing import Any

from distinit._core import Context, Group
from distinit._errors import bad_input
from distinit._frameworks import generators_kept
from distinit._random import RandomStream, Sampler
from distinit._sums import leaves_of
from distinit.torch import _subsets
from distinit.torch._rank import load_numpy_generator, seed_cpu_generator, seed_python_generators


class _IndexWithEpoch(int):
    """A sample's index, which carries its epoch to the worker."""

    epoch = 0


class BatchSampler:
    """For `DataLoader(batch_sampler=...)`: one batch for each of this rank's leaves, step by step.

    `steps` is a count, or a range such as `range(500, 1000)` to resume. Empty leaves are skipped.
    """

    def __init__(self, dist: Group, sampler: Sampler, steps: int | range) -> None:
        self._group = dist
        self._sampler = sampler
        self._leaves = leaves_of(dist, sampler.leaves)
        self._steps = steps if isinstance(steps, range) else range(steps)
        _batch_samplers.add(self)

    def __iter__(self) -> Iterator[list[int]]:
        for step in self._steps:
            epoch = self._sampler.epoch_of(step)
            for leaf in self._leaves:
                if samples := self._sampler.samples(step, leaf):
                    yield [_with_epoch(sample, epoch) for sample in samples]

    def __len__(self) -> int:
        return sum(
            len(self._leaves)
            if self._sampler.batch_size(step) >= self._sampler.leaves
            else sum(bool(self._sampler.samples(step, leaf)) for leaf in self._leaves)
            for step in self._steps
        )


_batch_samplers: weakref.WeakSet[BatchSampler] = weakref.WeakSet()


def refuse_batch_samplers(group: Group, leaves: int) -> None:
    """For a sum whose ranks would take another leaf's batch from a `BatchSampler`."""
    if any((item._group, item._sampler.leaves) == (group, leaves) for item in _batch_samplers):
        raise bad_input(
            "a BatchSampler gives each rank an equal share of consecutive leaves, but the leaves of"
            " a sharded model are dealt in rounds, with max_ranks in runs, and with spot_check some"
            " twice; use a StepLoader, or ask the Sampler for samples(step, leaf)"
        )


class SeededDataset:
    """Wraps a data set, so that each sample's augmentation is fixed by its number and epoch.

    It seeds the global generators of `random`, NumPy and PyTorch's CPU for each sample, and puts
    them back afterwards. The epoch comes from `BatchSampler`; a plain index is in epoch 0.

    If all ranks wrap a `Subset` and its indices differ between them, all raise.
    """

    def __init__(self, dist: Context, dataset: Any) -> None:
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise bad_input(
                f"a {type(dataset).__name__} cannot be indexed; use a map-style dataset"
            )
        _subsets.require_same(dist, dataset)
        self.dataset = dataset
        self._stream = RandomStream(dist, "augmentation")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        load_numpy_generator()
        with generators_kept():
            return [self._load(index) for index in indices]

    def _load(self, index: int) -> Any:
        stream = self._stream.for_sample(getattr(index, "epoch", 0), index)
        seed_python_generators(stream)
        seed_cpu_generator(stream)
        return self.dataset[int(index)]


def _with_epoch(sample: int, epoch: int) -> int:
    index = _IndexWithEpoch(sample)
    index.epoch = epoch
    return index
