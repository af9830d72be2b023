"""Reads this rank's micro-batches of the user's `DataLoader`, in its workers if it has any.

Every rank walks through the whole order of an epoch, and loads only its own share. The loading runs
in a second `DataLoader` with the user's settings, whose data set wraps the user's. All random
numbers follow from the seed, the epoch and the micro-batch's position in the epoch.

A stream is the samples of an `IterableDataset`, except in `EpochPlan.stream` and `RandomStream`.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from distinit._errors import bad_input
from distinit._frameworks import generators_kept
from distinit._random import RandomStream
from distinit._stopping import worker_signal_catcher
from distinit.torch._digest import digest_of
from distinit.torch._internals import hide_worker_info
from distinit.torch._own_generators import generators_in, kept, reseed
from distinit.torch._rank import load_numpy_generator, seed_cpu_generator, seed_python_generators
from distinit.torch._stream_probe import independent_copy

# A sampler is reseeded after this many batches, since reseeding for each would be slow. Changing
# the value changes the order of a sampler that draws as it iterates.
_BATCHES_PER_SEEDING = 256

# On a single rank, the key in `StepShare.batches` of a second load of micro-batch 0.
REPEAT = -1

# In which steps a rank loads micro-batch 0 although another rank computes it. Lightning needs this.
ExtraLoad = Literal["never", "when idle", "always"]


@dataclass(frozen=True)
class EpochPlan:
    """Says which micro-batches of one epoch this rank loads. A leaf is an index within a step."""

    seed: int
    epoch: int
    first_step: int
    micro_batches: int
    my_leaves: range
    is_in_rounds: bool
    # Whether every rank loads leaf 0 of the first step, so that the loads can be compared.
    wants_probe: bool
    extra_load: ExtraLoad
    is_alone: bool

    def position(self, step: int, leaf: int) -> int:
        """The micro-batch's index in the epoch."""
        return step * self.micro_batches + leaf

    def is_probe(self, step: int) -> bool:
        return self.wants_probe and step == self.first_step

    def wants_repeat(self, step: int) -> bool:
        """Whether to load leaf 0 twice, because there is no other rank to compare with."""
        return self.is_probe(step) and self.is_alone

    def stream(self, purpose: str, position: int) -> RandomStream:
        return RandomStream(self.seed, purpose).for_leaf(self.epoch, position)


@dataclass
class StepShare:
    """One rank's part of a step.

    A resumed epoch first yields the last step before the resume, without batches, so that its
    digest can be checked.
    """

    index: int
    # A hash of the step's samples, which must be the same on all ranks.
    digest: str
    # The number of micro-batches on all ranks together.
    size: int = 0
    is_last: bool = False
    batches: dict[int, Any] = field(default_factory=dict)
    # By leaf, the number of samples. It has a meaning only if the loader forms the batches.
    lengths: dict[int, int] = field(default_factory=dict)


class IndexedReader:
    """Reads a map-style data set, in the order of the user's sampler.

    The sampler runs in this process. Each micro-batch becomes a job for `_JobDataset`, which the
    workers load ahead.
    """

    def __init__(self, loader: DataLoader, own_leaves: int) -> None:
        is_batched = loader.batch_sampler is not None
        self._dataset = loader.dataset
        self._order = _unsharded(loader.batch_sampler if is_batched else loader.sampler)
        sampler = getattr(self._order, "sampler", self._order)
        generator = getattr(sampler, "generator", None)
        own_seed = generator.initial_seed() if isinstance(generator, torch.Generator) else ""
        self._purpose = f"order/{own_seed}"
        self._jobs = _JobSampler()

        workers = loader.num_workers
        self._loader = _loader_like(
            loader,
            _JobDataset(loader.dataset, loader.collate_fn, is_batched),
            sampler=self._jobs,
            num_workers=workers,
            persistent_workers=loader.persistent_workers,
            # A whole step loads while the one before it is computed.
            prefetch_factor=workers and max(loader.prefetch_factor, -(-own_leaves // workers)),
        )

    def shares(self, plan: EpochPlan) -> Iterator[StepShare]:
        for owner in (self._dataset, self._order, getattr(self._order, "sampler", None)):
            _set_epoch(owner, plan.epoch)
        draws = functools.partial(plan.stream, self._purpose)
        order = _seeded(self._order, generators_in(self._order), draws, _BATCHES_PER_SEEDING)
        steps = _split_into_steps(order, plan, digests_all=True)
        ahead, shares = itertools.tee(_with_repeat(share, plan) for share in steps)
        # An idle step gets an empty job, or prefetching would search the whole epoch for one.
        self._jobs.items = itertools.chain.from_iterable(
            [(plan, share.index, *item) for item in share.batches.items()] or [None]
            for share in ahead
        )
        loaded = iter(self._loader)
        for share in shares:
            batches = [next(loaded) for _ in share.batches or [None]]
            share.batches = dict(zip(share.batches, batches, strict=False))
            yield share


class StreamReader:
    """Reads an `IterableDataset`, in at most one worker, since several would split the stream."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    def shares(self, plan: EpochPlan) -> Iterator[StepShare]:
        _set_epoch(self._loader.dataset, plan.epoch)
        stream = _StreamDataset(self._loader, plan)
        # A resumed run compares the stream with its checkpoint instead.
        second_copy = independent_copy(stream) if plan.wants_repeat(0) else None
        repeat = None if second_copy is None else next(self._read(second_copy), None)
        with _node_splitter_explained():
            for share in self._read(stream):
                if repeat:
                    share.batches[REPEAT], repeat = repeat.batches[0], None
                yield share

    def _read(self, stream: "_StreamDataset") -> Iterator[StepShare]:
        for fields in _loader_like(
            self._loader,
            stream,
            num_workers=min(self._loader.num_workers, 1),
            prefetch_factor=self._loader.prefetch_factor,
        ):
            yield StepShare(**fields)


@contextlib.contextmanager
def _node_splitter_explained() -> Iterator[None]:
    """On several ranks, webdataset asks for a splitter. The data set must not be split here."""
    try:
        yield
    except ValueError as error:
        if "explicit nodesplitter" not in str(error):
            raise
        raise bad_input(
            "webdataset asks for a node splitter, but every rank must read the whole data set,"
            " whose batches distinit then distributes; pass nodesplitter=None to WebDataset"
        ) from error


class _JobSampler:
    """A sampler whose items are replaced for each epoch, so that persistent workers can stay."""

    items: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.items


class _SeededCaller:
    """Calls the user's code with the global generators seeded, and those that `owner` holds."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._generators: dict[str, Any] | None = None

    def __call__(self, work: Callable[[], Any], stream: RandomStream) -> Any:
        is_first = self._generators is None
        known = generators_in(self._owner) if self._generators is None else self._generators
        with _all_seeded(known, copy.copy(stream)):
            result = work()
        if is_first:
            # Some make their generator at first use, and seed it by the worker's number.
            self._generators = generators_in(self._owner)
            if set(map(id, self._generators.values())) != set(map(id, known.values())):
                return self(work, stream)
        return result


class _JobDataset(Dataset):
    """Loads and collates a whole micro-batch for each job, which takes the place of an index."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        self.dataset = dataset
        self._collate = collate
        self._is_batched = is_batched
        self._epoch: int | None = None

    def __getitem__(self, job: tuple[EpochPlan, int, int, Any] | None) -> Any:
        if job is None:
            return None
        plan, step, leaf, indices = job
        if plan.epoch != self._epoch:
            # A persistent worker has a copy of the data set, which may make new generators now.
            if torch.utils.data.get_worker_info() is not None and self._epoch is not None:
                _set_epoch(self.dataset, plan.epoch)
            self._epoch = plan.epoch
            self._call_seeded = _SeededCaller((self.dataset, self._collate))
        # In the probe, other ranks load leaf 0 twice. If the data set keeps state between samples,
        # their result then differs from rank 0's.
        loads_twice = plan.is_probe(step) and leaf == 0 and 0 not in plan.my_leaves
        for _ in range(2 if loads_twice else 1):
            stream = plan.stream("loading", plan.position(step, 0 if leaf == REPEAT else leaf))
            batch = self._call_seeded(lambda: self._collate(self._samples(indices)), stream)
        return batch

    def _samples(self, indices: Any) -> Any:
        if not self._is_batched:
            return self.dataset[indices]
        if load_many := getattr(self.dataset, "__getitems__", None):
            return load_many(indices)
        return [self.dataset[index] for index in indices]


class _StreamDataset(IterableDataset):
    """Reads the user's whole stream, and yields the fields of this rank's `StepShare`s."""

    def __init__(self, loader: DataLoader, plan: EpochPlan) -> None:
        self.dataset = loader.dataset
        self._collate = loader.collate_fn
        self._batch_size = loader.batch_size
        self._drop_last = loader.drop_last
        self._plan = plan

    def __iter__(self) -> Iterator[dict[str, Any]]:
        plan, call_seeded = self._plan, _SeededCaller(self._collate)
        # Some streams shuffle differently inside a worker, even if it is the only one.
        hide_worker_info()
        generators = generators_in(self.dataset)
        # The data set's own generators are restored after each epoch, as if a new worker had
        # started. So later epochs need seeds of their own.
        with kept(generators):
            if plan.epoch > 0:
                reseed(generators, plan.stream("stream", 0))
            draws = functools.partial(plan.stream, "reading")
            order = _seeded(self._micro_batches(), {}, draws, block_size=1)
            for share in _split_into_steps(order, plan, digests_all=False):
                for leaf, samples in share.batches.items():
                    collate = functools.partial(self._collate, samples)
                    stream = plan.stream("loading", plan.position(share.index, leaf))
                    share.batches[leaf] = call_seeded(collate, stream)
                yield vars(share)  # Pinning looks into dictionaries only.

    def _micro_batches(self) -> Iterator[Any]:
        if self._batch_size is None:
            yield from self.dataset
        else:
            yield from torch.utils.data.BatchSampler(
                self.dataset, self._batch_size, self._drop_last
            )


def _split_into_steps(
    order: Iterator[Any], plan: EpochPlan, *, digests_all: bool
) -> Iterator[StepShare]:
    """Cuts an epoch's micro-batches into steps, and keeps the micro-batches that this rank loads.

    A step's digest covers all its micro-batches with `digests_all`, and otherwise the first one.
    """
    end = object()
    item = next(order, end)
    for index in itertools.count():
        if item is end:
            return
        share, digested = StepShare(index, ""), []
        while item is not end and share.size < plan.micro_batches:
            if share.size == 0 or digests_all:
                digested.append(item)
            if share.size == 0 or share.size in plan.my_leaves:
                share.batches[share.size] = item
            share.size += 1
            item = next(order, end)
        if index < plan.first_step - 1:
            continue
        share.is_last, share.digest = item is end, digest_of(digested)
        wants_extra = plan.extra_load == "always" or (
            plan.extra_load != "never" and len(share.batches) == 1
        )
        if index < plan.first_step:
            share.batches = {}
        elif not (0 in plan.my_leaves or plan.is_probe(index) or wants_extra):
            del share.batches[0]
        share.lengths = {
            leaf: len(samples) for leaf, samples in share.batches.items() if type(samples) is list
        }
        yield share


def _with_repeat(share: StepShare, plan: EpochPlan) -> StepShare:
    if plan.wants_repeat(share.index):
        share.batches[REPEAT] = share.batches[0]
    return share


def _seeded(
    items: Iterable[Any],
    generators: dict[str, Any],
    stream_of: Callable[[int], RandomStream],
    block_size: int,
) -> Iterator[Any]:
    """Reads `items` in blocks, with the generators seeded for each block."""
    iterator = itertools.chain(items)  # It calls iter(), which may draw, at the first item.
    for block_index in itertools.count():
        with _all_seeded(generators, stream_of(block_index)):
            # Some samplers refill the one list that they yield.
            block = [
                list(item) if type(item) is list else item
                for item in itertools.islice(iterator, block_size)
            ]
        yield from block
        if len(block) < block_size:
            return


@contextlib.contextmanager
def _all_seeded(generators: dict[str, Any], stream: RandomStream) -> Iterator[None]:
    load_numpy_generator()
    with generators_kept(), kept(generators):
        reseed(generators, stream)
        seed_python_generators(stream)
        seed_cpu_generator(stream)
        yield


def _unsharded(sampler: Any) -> Any:
    """A `DistributedSampler` becomes that of a job of one, which pads and drops nothing."""
    if isinstance(sampler, DistributedSampler):
        whole = copy.copy(sampler)
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = len(sampler.dataset)
        return whole
    if isinstance(getattr(sampler, "sampler", None), DistributedSampler):
        whole = copy.copy(sampler)
        whole.sampler = _unsharded(sampler.sampler)
        return whole
    return sampler


def batch_count(loader: DataLoader) -> int:
    """The number of batches on all ranks together. Raises `TypeError` if that is not known."""
    if isinstance(loader.dataset, IterableDataset):
        return len(loader)
    return len(_unsharded(loader.sampler if loader.batch_sampler is None else loader.batch_sampler))


def batch_size_of(loader: DataLoader) -> int | None:
    """None if the loader does not say, as when its data set forms the batches."""
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _set_epoch(owner: object, epoch: int) -> None:
    if callable(set_epoch := getattr(owner, "set_epoch", None)):
        set_epoch(epoch)


def _loader_like(
    loader: DataLoader, dataset: Any, *, prefetch_factor: int | None, **options: Any
) -> DataLoader:
    """A `DataLoader` over `dataset` that has the user's settings, and forms no batches itself."""
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        prefetch_factor=prefetch_factor or None,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
        worker_init_fn=functools.partial(
            _start_worker, worker_signal_catcher(), loader.worker_init_fn
        ),
        # Without one it would draw its workers' seeds from the global generator.
        generator=torch.Generator(),
        **options,
    )


def _start_worker(
    catch_signals: Callable[[], None], users_start: Callable[[int], None] | None, worker_id: int
) -> None:
    catch_signals()
    # The user's code expects to find its own data set in the worker's info.
    info = torch.utils.data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_start is not None:
        users_start(worker_id)


def _unchanged(batch: Any) -> Any:
    return batch
