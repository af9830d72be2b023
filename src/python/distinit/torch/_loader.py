"""`StepLoader`, which groups a `DataLoader`'s batches into steps of a fixed number of them.

`_reading.py` loads the data. This file keeps the position, and checks that all ranks see the same
samples. A leaf is the index of a micro-batch within its step.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from distinit import _core, _log, _strict
from distinit._collectives import allgather_object
from distinit._core import Group
from distinit._errors import bad_input
from distinit._random import master_seed_of
from distinit._sharing import require_group
from distinit.torch import _dealing, _subsets
from distinit.torch._digest import digest_of
from distinit.torch._driver import StepRequest
from distinit.torch._rank import all_generators_kept, seed_all_generators
from distinit.torch._reading import (
    REPEAT,
    EpochPlan,
    ExtraLoad,
    IndexedReader,
    StepShare,
    StreamReader,
    batch_count,
)
from distinit.torch._sharding import exchange

_STATE_VERSION = 1
_MOST_MICRO_BATCHES = 2**20
_ORDERS_DIFFER = (
    "the ranks' DataLoaders give different samples. Every rank must see the whole data set in the"
    " same order: do not shard it yourself, and seed any generator of the sampler or of an"
    " IterableDataset alike on all ranks. For a WebDataset, pass nodesplitter=None"
)


class Step:
    """One optimizer step's micro-batches. A `StepLoader` makes it.

    To train on them, iterate over `GradientSum.micro_batches(step)`.
    """

    def __init__(
        self, loader: "StepLoader", plan: EpochPlan, share: StepShare, number: int
    ) -> None:
        """Not part of the public API."""
        self.epoch = plan.epoch
        """The epoch that it belongs to, from 0."""
        self.number = number
        """Counts the loader's steps from 0, through all epochs."""
        self.size = share.size
        """Its micro-batches on all ranks together; fewer in an epoch's last step."""
        self.is_last = share.is_last
        """Whether its epoch ends with it."""
        self._loader = loader
        self._group = loader._group
        self._dist = _core.context_of(self._group)
        self._plan = plan
        self._share = share
        self._batches = {
            leaf: batch for leaf, batch in share.batches.items() if leaf in plan.my_leaves
        }

    def for_evaluation(self) -> Iterator[Any]:
        """Yields this rank's micro-batches, if any, with the generators seeded. Sums nothing.

        If FSDP2 has sharded a model over these ranks, all must run this to its end.
        """
        # The ranks may gather their results in order, so the batches must be consecutive.
        batches = self._batches_dealt(in_rounds=False)
        return (batch for _, batch in self._by_leaf(batches))

    def _by_leaf(self, batches: dict[int, Any] | None = None) -> Iterator[tuple[int, Any]]:
        """Yields this rank's leaves with their batches, after seeding the generators for each."""
        with all_generators_kept(self._dist), exchange.serving(self._group):
            for leaf, batch in (self._batches if batches is None else batches).items():
                self._seed(leaf, "")
                yield leaf, batch

    def _summary(self) -> str:
        end = ", the last" if self.is_last else ""
        share = self._share
        return f"step {share.index} of epoch {self.epoch}{end}, with samples {share.digest}"

    def _require_same_samples(self) -> None:
        """Collective."""
        _core.require_same_value(self._group, self._summary(), "StepLoader", _ORDERS_DIFFER)

    def _is_shared_like(self, group: Group) -> bool:
        return (group.rank, group.size) == (self._group.rank, self._group.size)

    def _batches_dealt(self, *, in_rounds: bool) -> dict[int, Any]:
        """Collective. Returns this rank's batches by leaf, if they are dealt in that way.

        If the loader has guessed the other way, it follows this one from its next pass. Once it has
        fed a sharded model, it keeps dealing in rounds.
        """
        self._loader._deals_in_rounds = in_rounds or bool(self._loader._deals_in_rounds)
        count = self._plan.micro_batches
        if in_rounds == self._plan.is_in_rounds or not 1 < self._group.size < count:
            return self._batches
        return _dealing.pass_on(self._group, self._batches, count, in_rounds=in_rounds)

    def _request(self, stream: str | None) -> StepRequest:
        # The draws follow from the seed and the position in the epoch, whatever the step's number.
        draws = f"{self._plan.seed}/{self.epoch}", self._share.index
        return StepRequest(
            self.number,
            draws=draws if stream is None else None,
            is_full=self.size == self._plan.micro_batches,
            seed=lambda leaf: self._seed(leaf, stream or ""),
        )

    def _position(self, leaf: int) -> int:
        return self._plan.position(self._share.index, leaf)

    def _seed(self, leaf: int, stream: str) -> None:
        seed_all_generators(self._dist, self._plan.stream(f"step/{stream}", self._position(leaf)))


class StepLoader:
    """Wraps a `DataLoader`, and yields a `Step` for every `micro_batches` of its batches.

    The samples, their order and all draws in loading depend on neither the number of ranks nor that
    of workers. Nothing is padded or dropped. Iterating is collective on `dist`, the context or any
    group, and each pass is the next epoch. `seed` replaces the master seed. `max_ranks` must
    be that of the `GradientSum`, and changes only which rank loads a batch.
    """

    def __init__(
        self,
        dist: Group,
        loader: DataLoader,
        micro_batches: int,
        *,
        seed: int | None = None,
        max_ranks: int | None = None,
    ) -> None:
        require_micro_batches(micro_batches)
        require_group(dist)
        _require_plain(loader)
        self.loader = loader
        self.micro_batches = operator.index(micro_batches)
        self.max_ranks = _dealing.effective_max_ranks(max_ranks, self.micro_batches)
        self._group = dist
        self._seed = master_seed_of(_core.context_of(dist) if seed is None else seed)
        self._reader: IndexedReader | StreamReader
        if isinstance(loader.dataset, IterableDataset):
            self._reader = StreamReader(loader)
            if loader.num_workers > 1 and dist.rank == 0:
                _log.warn(
                    f"one worker reads an IterableDataset, not {loader.num_workers}, so that the"
                    " order of its samples is fixed; set num_workers=1, and move slow work into the"
                    " collate function, which runs only for a rank's own micro-batches"
                )
        else:
            own = _dealing.own_leaves(dist, self.micro_batches, self.max_ranks, in_rounds=False)
            self._reader = IndexedReader(loader, len(own))
        _subsets.defer_comparison(loader.dataset)

        # The probe loads the first micro-batch again, to find loading that does not repeat. Without
        # `strict`, a single rank skips it.
        self._has_probed = dist.size == 1 and _core.context_of(dist).options["strict"] != "on"
        self._extra_load: ExtraLoad = "never"
        # None until a step's batches have been asked for.
        self._deals_in_rounds: bool | None = None
        # Whether the steps' user compares the ranks' samples, in an exchange that it makes anyway.
        self._defers_comparison = False
        self._next_step_number = 0
        # Each is an epoch and a step in it: where the next pass starts, and where a resumed run
        # would start.
        self._start = self._reached = (0, 0)
        # While a loop's body runs: its epoch, and the number of steps that its pass has yielded.
        self._open_pass: tuple[int, int] | None = None
        self._last_digest = ""

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        return -(-batch_count(self.loader) // self.micro_batches)

    @property
    def epoch(self) -> int:
        """That of the next pass."""
        return self._start[0]

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass. After `load_state_dict`, the saved epoch keeps its position."""
        if not 0 <= operator.index(epoch) < 2**63:
            raise bad_input(f"an epoch cannot be {epoch}; count from 0")
        if epoch != self.epoch:
            self._seek(operator.index(epoch), 0)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last step that was yielded. It is the same on all ranks."""
        return {
            "version": _STATE_VERSION,
            "seed": self._seed,
            "micro_batches": self.micro_batches,
            "epoch": self._reached[0],
            "step": self._reached[1],
            "number": self._next_step_number,
            "digest": self._last_digest,
            **({} if self.max_ranks is None else {"max_ranks": self.max_ranks}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from that position and with that seed, on any number of ranks."""
        require_state(state)
        if state["micro_batches"] != self.micro_batches:
            _strict.refuse(
                self._group,
                f"the checkpoint was made with micro_batches={state['micro_batches']}, not"
                f" {self.micro_batches}, so the resumed run would repeat or skip samples; keep the"
                " count, whatever the number of ranks",
            )
        elif state.get("max_ranks") != self.max_ranks:
            _strict.refuse(
                self._group,
                f"the checkpoint was made with max_ranks={state.get('max_ranks')}, not"
                f" {self.max_ranks}, so the resumed run would add its gradients in another order;"
                " keep that argument, whatever the number of ranks",
            )
        self._seed, self._next_step_number = state["seed"], state["number"]
        self._seek(state["epoch"], state["step"])
        if state["micro_batches"] == self.micro_batches:
            self._last_digest = state["digest"]

    def __iter__(self) -> Iterator[Step]:
        # A loop that was written for DDP calls `set_epoch` on the sampler.
        if isinstance(sampler := self.loader.sampler, DistributedSampler):
            self.set_epoch(max(self.epoch, sampler.epoch))
        epoch, first_step = self._start
        self._start = epoch + 1, 0
        in_rounds = self._deals_in_rounds
        if in_rounds is None:
            in_rounds = self.max_ranks is None and _dealing.expects_rounds(
                self._group, self.micro_batches
            )
        plan = EpochPlan(
            self._seed,
            epoch,
            first_step,
            self.micro_batches,
            _dealing.own_leaves(
                self._group, self.micro_batches, self.max_ranks, in_rounds=in_rounds
            ),
            is_in_rounds=in_rounds,
            wants_probe=not self._has_probed,
            extra_load=self._extra_load,
            is_alone=self._group.size == 1,
        )
        return self._steps(plan)

    def _steps(self, plan: EpochPlan) -> Iterator[Step]:
        _subsets.compare_pending(self._group)
        shares = self._reader.shares(plan)
        if plan.first_step > 0:
            self._check_resumed(plan.first_step - 1, next(shares, None))
        for share in shares:
            step = Step(self, plan, share, self._next_step_number)
            if not (self._defers_comparison and self._has_probed):
                step._require_same_samples()
            if not self._has_probed:
                self._probe(share)
            self._reached = (plan.epoch + 1, 0) if share.is_last else (plan.epoch, share.index + 1)
            self._last_digest = share.digest
            self._next_step_number += 1
            self._open_pass = plan.epoch, share.index + 1
            try:
                yield step
            finally:
                self._open_pass = None
        self._reached = plan.epoch + 1, 0

    def _state_within_pass(self) -> dict[str, Any]:
        """In an epoch's last step, this state resumes with an empty pass and not the next epoch."""
        epoch, step = self._open_pass or self._reached
        return self.state_dict() | {"epoch": epoch, "step": step}

    def _seek(self, epoch: int, step: int) -> None:
        if (epoch, step) != self._reached:
            self._last_digest = ""
        self._start = self._reached = epoch, step

    def _check_resumed(self, index: int, before: StepShare | None) -> None:
        if before is None or self._last_digest not in ("", before.digest):
            _strict.refuse(
                self._group,
                f"step {index} now has other samples than when the checkpoint was made, so the"
                " resumed run would repeat or skip samples; keep the data set, its order and the"
                " batch size",
            )

    def _probe(self, share: StepShare) -> None:
        """Compares loads of one micro-batch: one on each rank, or two on a single rank."""
        self._has_probed = True
        digest = digest_of(share.batches[0])
        if self._group.size == 1:
            if digest_of(share.batches.pop(REPEAT, share.batches[0])) == digest:
                return
            finding = "two loads of the first micro-batch gave different values"
        else:
            digests = allgather_object(self._group, digest, name="StepLoader")
            other = next((rank for rank, value in enumerate(digests) if value != digests[0]), None)
            if other is None:
                return
            finding = f"ranks 0 and {other} load different values for the same samples"
        _strict.refuse(
            self._group,
            f"{finding}, so the result would depend on the run and on the number of ranks; build,"
            " shuffle and split the data set with one seed on all ranks, keep no state from one"
            " sample for the next, and draw from the generators of PyTorch, NumPy or random",
            on_all_ranks=True,
        )


def require_micro_batches(count: Any) -> None:
    is_whole = hasattr(count, "__index__") and not isinstance(count, bool)
    if not is_whole or not 1 <= count <= _MOST_MICRO_BATCHES:
        raise bad_input(
            f"micro_batches cannot be {count!r}; use a whole number from 1 to {_MOST_MICRO_BATCHES}"
        )


def require_state(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > _STATE_VERSION:
        raise bad_input(
            f"the loader's saved state has version {version}, and this release reads version"
            f" {_STATE_VERSION}; upgrade distinit"
        )
    numbers = ("seed", "micro_batches", "epoch", "step", "number")
    if not (
        version == _STATE_VERSION
        and all(type(state.get(key)) is int and 0 <= state[key] < 2**64 for key in numbers)
        and isinstance(state.get("digest"), str)
    ):
        raise bad_input(f"a StepLoader cannot load {state!r:.200}; pass its state_dict()")


def _require_plain(loader: object) -> None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise bad_input(
            f"distinit needs a plain torch.utils.data.DataLoader, not a {type(loader).__name__},"
            " which iterates in its own way; pass the loader before anything wraps it. Any other"
            " iterable fits into a DataLoader as an IterableDataset, with batch_size=None"
        )
