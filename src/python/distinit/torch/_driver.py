"""The Python side of the step driver, which runs micro-batches and sums their gradients."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from distinit import _core, _log
from distinit._core import Group
from distinit._random import RandomStream
from distinit._sharing import errors_shared
from distinit.torch import _dealing, _micro_batch, _optimizers, _own_generators, _subsets
from distinit.torch._model import Model
from distinit.torch._rank import all_generators_kept
from distinit.torch._restoring import model_restored
from distinit.torch._sharding import exchange, units
from distinit.torch._sharding.gradients import ShardedGradients
from distinit.torch._spot_check import Check, Result, SpotChecker
from distinit.torch._weights import fingerprint_of

_Input = TypeVar("_Input")
_NO_COLLECTIVES_IN_REPEAT = "A spot check repeats a micro-batch on one rank; turn spot_check off"


@dataclass(frozen=True)
class StepRequest:
    """Describes one step to the driver."""

    number: int
    # A name and an index for the step's random numbers, by which a repeated step is noticed.
    draws: tuple[str, int] | None
    # False if some micro-batches have no samples.
    is_full: bool
    # Seeds the random generators for the micro-batch with that index.
    seed: Callable[[int], None]


class _NoShards:
    """Stands in for `ShardedGradients` if the C++ driver sums all gradients. It does nothing."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.observer: Callable[[str, torch.Tensor], None] | None = None
        self.sums_gradients = True

    def begin_step(self) -> None: ...
    def begin_round(self, index: int) -> None: ...
    def end_round(self) -> None: ...
    def finish(self, reports: Sequence[bytes]) -> None: ...
    def abandon(self) -> None: ...

    def report(self) -> bytes:
        return b""


class Driver:
    """Runs a module's training steps, for `GradientSum` and the adapters. Making one is collective.

    The state machine is the C++ `StepDriver`. This class adds what only Python knows: it seeds the
    random generators for each micro-batch, and tells the module's `StepTracker` where the step
    stands. A step looks like this:

        driver.optimizers.begin_step(group, number)
        with driver.step(request):
            for leaf, batch in driver.micro_batches(batches):
                ...
            driver.end_micro_batches()
            driver.finish()

    If FSDP2 has sharded the module, the leaves are dealt in rounds, and `ShardedGradients` sums the
    gradients in place of the C++ driver.
    """

    def __init__(
        self,
        group: Group,
        module: torch.nn.Module,
        leaves: int,
        name: str,
        *,
        max_ranks: int | None,
        overlap: bool,
        unused_get_zeros: bool = False,
    ) -> None:
        self.group = group
        with errors_shared(group):
            self.is_sharded = units.is_sharded(module)
            self.my_leaves = _dealing.own_leaves(
                group, leaves, max_ranks, in_rounds=self.is_sharded
            )
            _dealing.note_sum(group, leaves, in_rounds=self.is_sharded)
            self._shards: ShardedGradients | _NoShards = _NoShards(len(self.my_leaves))
            if self.is_sharded:
                self._shards = ShardedGradients(group, module, leaves, name, unused_get_zeros)
            self._model = Model(group, module, leaves, overlap, self.is_sharded)
            self._core = _core.StepDriver(
                group,
                self._model,
                leaves,
                max_ranks,
                overlap,
                unused_get_zeros,
                self.is_sharded,
                name,
            )
            self._core.connect()
        self.optimizers = _optimizers.tracker_of(group, module)
        _micro_batch.watch_collectives(_core.context_of(group))
        self._request: StepRequest | None = None
        self._has_run_micro_batch = False
        self._generators: dict[str, Any] = {}
        self._module = module
        interval = _core.context_of(group).options["spot_check"]
        self._spot_checker = (
            None if interval == "off" else SpotChecker(group, module, int(interval))
        )
        # Whether the running micro-batch is a spot check's repeat, whose results do not count.
        self.is_repeat = False

    @property
    def layers(self) -> list[torch.nn.Module]:
        """The module's layers, as they were when the latest step began."""
        return self._model.snapshot.layer_list

    @contextlib.contextmanager
    def step(
        self, request: StepRequest, announcement: bytes | None = None
    ) -> Iterator[list[bytes]]:
        """Collective. Begins a step, and restores the random generators when the block ends.

        All ranks or none pass an `announcement`, and the block gets those of all ranks.
        If the block is left before `finish`, the gradients are dropped and the writes to buffers
        are undone. Writes to trained parameters may remain.
        """
        _core.leave_micro_batch()
        _subsets.compare_pending(self.group)
        self._request, self._has_run_micro_batch = request, False
        try:
            with _log.warnings_deferred(), errors_shared(self.group):
                self._shards.begin_step()
                announcements = self._core.begin_step(
                    request.number, request.draws, request.is_full, announcement
                )
            self._generators = _own_generators.generators_of_layers(
                self._model.snapshot.layers, self._model.attribute_types
            )
            # Without restoring, later random numbers would follow this rank's last micro-batch.
            with (
                all_generators_kept(_core.context_of(self.group)),
                _own_generators.kept(self._generators),
                self._model.counting_calls(),
            ):
                yield announcements
        except BaseException:
            # A loop that was left may be closed only after a later step has begun.
            if self._request is request and self.optimizers.open_step == request.number:
                self.optimizers.is_in_micro_batch = False
                self._shards.abandon()
                self._model.snapshot.expect_changes()
                self._core.abandon()
            raise

    def micro_batches(self, work: Mapping[int, _Input]) -> Iterator[tuple[int, _Input]]:
        """Yields this rank's leaves in `work`, and their inputs. The loop's body computes them.

        In a step with a spot check, it may also yield a repeat of any rank's micro-batch.
        """
        assert self._request is not None
        leaves, checker = self.my_leaves, self._spot_checker
        check = checker and checker.plan(self._request.number, work)
        results: list[Result] = []
        with exchange.serving(self.group):
            if check:
                yield from self._repeat(check, [check.checker], results)
            for turn in range(self.turns):
                if turn >= len(leaves) or leaves[turn] not in work:
                    with self.idle_turn(turn):
                        pass
                    continue
                is_checked = check and check.leaf == leaves[turn]
                with self.micro_batch(turn, results if is_checked else None):
                    yield leaves[turn], work[leaves[turn]]
            if checker and check and not checker.passes(check, results):
                # This gives the model its state at the start of the step.
                self._model.snapshot.expect_changes()
                self._core.abandon()
                yield from self._repeat(check, [check.owner, check.checker, check.third], results)
                checker.fail(check, results)

    @property
    def turns(self) -> int:
        """This rank has one for each of its leaves. For a sharded model, all have equally many."""
        return self._shards.rounds

    @contextlib.contextmanager
    def micro_batch(self, turn: int, results: list[Result] | None = None) -> Iterator[None]:
        """The block computes that turn's leaf. Run the turns in order, in `exchange.serving`.

        If `results` is given, it gets the fingerprints of the gradients.
        """
        leaf = self.my_leaves[turn]
        self._shards.begin_round(turn)
        self._seed(leaf)
        with errors_shared(self.group):
            self._core.begin_micro_batch(leaf)
        self._has_run_micro_batch = True
        with self._running(results):
            yield
        with errors_shared(self.group):
            self._core.end_micro_batch(leaf)

    @contextlib.contextmanager
    def idle_turn(self, turn: int) -> Iterator[None]:
        """A turn without samples. For a sharded model, this rank still serves the others."""
        self._shards.begin_round(turn)
        yield
        with errors_shared(self.group):
            self._shards.end_round()
            self._model.snapshot.expect_changes()
            if turn < len(self.my_leaves):
                self._core.skip_micro_batch(self.my_leaves[turn])

    def _seed(self, leaf: int) -> None:
        assert self._request is not None
        self._request.seed(leaf)
        if self._generators:
            _own_generators.reseed(self._generators, RandomStream(torch.initial_seed(), "layers"))

    @contextlib.contextmanager
    def _running(self, results: list[Result] | None) -> Iterator[None]:
        """Wraps the program's code in a micro-batch or a repeat, and ends the round."""
        result: Result = {}

        def observe(name: str, gradient: torch.Tensor) -> None:
            result.setdefault(name, []).append(fingerprint_of(gradient.to_dense()))

        self._shards.observer = None if results is None else observe
        self.optimizers.is_in_micro_batch = True
        before = _micro_batch.Activity.so_far()
        yield
        with errors_shared(self.group):
            try:
                before.check_since(self.group)
            finally:
                _core.leave_micro_batch()
            self.optimizers.end_micro_batch()
            self._shards.end_round()
            self._model.snapshot.expect_changes()
            if results is not None:
                for name, parameter in self._module.named_parameters():
                    if parameter.grad is not None:
                        observe(name, parameter.grad)
                results.append(result)

    def _repeat(
        self, check: Check, ranks: list[int | None], results: list[Result]
    ) -> Iterator[tuple[int, Any]]:
        """Collective. Those ranks compute the checked micro-batch, and leave no trace of it."""
        assert self._spot_checker is not None
        self._shards.begin_round(0)
        self._shards.sums_gradients, self.is_repeat = False, True
        try:
            if self.group.rank not in ranks:
                with errors_shared(self.group):
                    self._shards.end_round()
                return
            repeated = self._spot_checker.input_of(check)
            self._seed(check.leaf)
            scope = _core.MicroBatchScope(self.group, _NO_COLLECTIVES_IN_REPEAT)
            with model_restored(self._module), contextlib.closing(scope), self._running(results):
                yield check.leaf, repeated
            self._module.zero_grad()
            self._model.take_layer_activity()
        finally:
            self._shards.sums_gradients, self.is_repeat = True, False
            self._model.snapshot.expect_changes()

    def end_micro_batches(self) -> None:
        """Checks what the micro-batches have done to the model. This waits for the GPU."""
        with _log.warnings_deferred(), errors_shared(self.group):
            self._core.end_micro_batches()

    def finish(self, results: bytes = b"") -> list[bytes]:
        """Collective. Sets the gradients, and returns the `results` of all ranks."""
        with _log.warnings_deferred():
            with errors_shared(self.group):
                report = self._shards.report()
                messages = self._core.finish(report + results)
                self._shards.finish([message[: len(report)] for message in messages])
            self.optimizers.end_step(
                frozenset() if self.is_sharded else self._model.snapshot.parameter_ids
            )
        if not self._has_run_micro_batch:
            _optimizers.initialize_scalers_without_a_loss()
        return [message[len(report) :] for message in messages]
