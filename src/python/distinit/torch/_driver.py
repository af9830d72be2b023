"""The library's step driver, with what Python adds to a step: its generators and its optimizers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from distinit import _core, _log
from distinit._core import Group
from distinit._random import RandomStream
from distinit._sharing import errors_shared
from distinit._sums import leaves_of
from distinit.torch import _micro_batch, _optimizers, _own_generators, _subsets
from distinit.torch._model import Model
from distinit.torch._rank import all_generators_kept


@dataclass(frozen=True)
class StepRequest:
    """The library's `StepRequest`, and how to seed a micro-batch."""

    number: int
    draws: tuple[str, int] | None
    is_full: bool
    seed: Callable[[int], None]


class Driver:
    """Runs a module's steps. Making one is collective. A step looks like this:

    with driver.step(request):
        for leaf in driver.my_leaves:
            with driver.micro_batch(leaf):  # Or driver.skip(leaf).
                ...
        driver.finish()
    """

    def __init__(
        self,
        group: Group,
        module: torch.nn.Module,
        leaves: int,
        name: str,
        *,
        overlap: bool,
        unused_get_zeros: bool = False,
    ) -> None:
        self.group = group
        with errors_shared(group):
            self.my_leaves = leaves_of(group, leaves)
            self._model = Model(group, module, leaves, overlap)
            self._core = _core.StepDriver(
                group, self._model, leaves, overlap, unused_get_zeros, name
            )
            self._core.connect()
        self.optimizers = _optimizers.tracker_of(group, module)
        _micro_batch.watch_collectives(_core.context_of(group))
        self._request: StepRequest | None = None
        self._has_worked = False
        self._generators: dict[str, Any] = {}

    @contextlib.contextmanager
    def step(self, request: StepRequest) -> Iterator[None]:
        """Collective. A step that is left before `finish` has no effect on the module."""
        _core.leave_micro_batch()
        _subsets.compare_pending(self.group)
        self._request, self._has_worked = request, False
        try:
            with _log.warnings_deferred(), errors_shared(self.group):
                self._core.begin_step(request.number, request.draws, request.is_full)
            self._generators = _own_generators.generators_of_layers(self._model.layers)
            # Otherwise draws after the step would go on from this rank's last micro-batch.
            with (
                all_generators_kept(_core.context_of(self.group)),
                _own_generators.kept(self._generators),
                self._model.counting_calls(),
            ):
                yield
        except BaseException:
            # A loop that was left may be closed only after a later step has begun.
            if self._request is request and self.optimizers.open_step == request.number:
                self.optimizers.forget_leaf()
                self._core.abandon()
            raise

    @contextlib.contextmanager
    def micro_batch(self, leaf: int, loop: _optimizers.Loop | None = None) -> Iterator[None]:
        """`loop` is the `for` loop that runs the micro-batch, if the user has written it."""
        assert self._request is not None
        self._request.seed(leaf)
        if self._generators:
            _own_generators.reseed(self._generators, RandomStream(torch.initial_seed(), "layers"))
        with errors_shared(self.group):
            self._core.begin_micro_batch(leaf)
        self.optimizers.begin_leaf(loop)
        self._has_worked = True
        before = _micro_batch.Activity.so_far()
        yield
        with errors_shared(self.group):
            try:
                before.check_since(self.group)
            finally:
                _core.leave_micro_batch()
            self.optimizers.end_leaf()
            self._core.end_micro_batch(leaf)

    def skip(self, leaf: int) -> None:
        """For a micro-batch without samples."""
        with errors_shared(self.group):
            self._core.skip_micro_batch(leaf)

    def finish(self, results: bytes = b"") -> list[bytes]:
        """Collective. Sets the gradients, and returns the `results` of all ranks."""
        with _log.warnings_deferred():
            with errors_shared(self.group):
                all_results = self._core.finish(results)
            self.optimizers.end()
        if not self._has_worked:
            _optimizers.initialize_scalers_without_a_loss()
        return all_results
