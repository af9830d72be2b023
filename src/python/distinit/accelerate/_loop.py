"""Follows the script's loops, and runs a step's micro-batches inside their iterations.

A micro-batch begins with `accumulate`, or else with the first pass through a prepared model that is
in training mode. It ends with `backward`, and the step's last `backward` also sums the gradients.
A loop that would compute something else on another number of ranks is refused.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from torch.optim.lr_scheduler import LRScheduler

from distinit import _log, _strict
from distinit._core import Context
from distinit._errors import bad_input
from distinit._patching import replaced
from distinit.accelerate._loader import PreparedLoader
from distinit.accelerate._pass import Pass
from distinit.accelerate._step import OpenStep
from distinit.torch._evaluation_buffers import EvaluationBuffers
from distinit.torch._sharding import units
from distinit.torch._training import Training, announce, seed_epoch


class _Iteration:
    """One iteration of a loop on this rank, from its batch until it asks for the next."""

    def __init__(self, current: Pass) -> None:
        self.current = current
        self.has_begun = False
        self.has_ended = False
        self.has_gathered = False
        self.has_evaluated = False
        # Whether another loader's micro-batch has run while this batch was out.
        self.has_seen_other_training = False
        # Removes the hooks that wait for the first pass through a model.
        self.hooks = contextlib.ExitStack()


class Loop:
    """The state of all loops over one `Accelerator`'s loaders. These loops may nest."""

    def __init__(
        self,
        accelerator: accelerate.Accelerator,
        dist: Context,
        micro_batches: int,
        max_ranks: int | None,
    ) -> None:
        self.micro_batches = micro_batches
        self.max_ranks = max_ranks
        self.steps_done = 0
        self.step_loss: float | None = None
        # The loader of the latest step.
        self.training_loader: PreparedLoader | None = None
        # Whether the last sum still waits for an optimizer.
        self.has_unused_gradients = False
        # It is called once, before the next step.
        self.before_next_step: Callable[[], None] | None = None

        self._accelerator = accelerator
        self._dist = dist
        # The iterations that are running, the innermost last.
        self._iterations: list[_Iteration] = []
        self._step: OpenStep | None = None
        self._learning_rates: list[float] = []
        self._module = torch.nn.ModuleList()
        self._training: Training | None = None
        # Whether an evaluation with dummy passes has just ended, and whether it has gathered.
        self._follows_dummies = False
        self._has_gathered_dummies = False

    @property
    def is_step_open(self) -> bool:
        return self._step is not None

    @property
    def is_sharded(self) -> bool:
        return any(map(units.is_sharded, self._accelerator._models))

    def iterate(self, loader: PreparedLoader) -> Iterator[Any]:
        """Collective. Yields this rank's batches of one pass over `loader`."""
        models, state = self._accelerator._models, self._accelerator.gradient_state
        expects_training = torch.is_grad_enabled() and any(model.training for model in models)
        current = Pass(loader, expects_training=expects_training, is_sharded=self.is_sharded)
        watchers = [EvaluationBuffers(model) for model in models]
        steps_before, has_gathered, is_complete = self.steps_done, False, False
        state._add_dataloader(current)
        try:
            for batch in current:
                with self._iteration(current) as iteration:
                    try:
                        yield batch
                    finally:
                        has_gathered |= iteration.has_gathered
                self._check_iteration(iteration, watchers)
                if current.is_training:
                    watchers = []
            is_complete = True
        finally:
            state._remove_dataloader(current)
            has_trained = bool(current.is_training) and self.steps_done > steps_before
            if self._step is not None and self._step.owner is current:
                _log.warn(
                    f"the loop was left within step {self.steps_done}, whose micro-batches are"
                    " dropped; leave it only when accelerator.sync_gradients is true"
                )
                self.abandon_step()
            loader.end_pass(has_trained=has_trained, is_complete=is_complete)
            if current.has_begun and self._step is None and (is_complete or not has_trained):
                # Later random numbers would otherwise follow this rank's last batch.
                purpose = f"after a pass/{self.steps_done}"
                seed_epoch(self._dist, loader.steps._seed, current.step.epoch, purpose)
            if has_gathered and not (is_complete or current.is_training) and self._dist.size > 1:
                _log.warn(
                    "an evaluation was left early, so its samples depend on the number of ranks;"
                    " give its loader a Subset instead"
                )
        for watcher in watchers if current.has_begun else ():
            watcher.check_large_buffers(self._dist)
        self._follows_dummies = current.has_had_dummies and not current.is_training
        self._has_gathered_dummies = has_gathered

    # Training

    def begin_micro_batch(self) -> None:
        """Collective. It does nothing if this iteration's micro-batch has begun already."""
        iteration = self._training_iteration("accelerator.accumulate")
        if iteration.has_begun:
            return
        iteration.hooks.close()
        current = iteration.current
        current.settle(is_training=True)
        if not current.is_training or (self._step and self._step.owner is not current):
            raise bad_input(
                "this loop has not trained on each batch that it took, so its steps would depend"
                " on the number of ranks. Take one batch at a time, gather only after backward,"
                " and skip batches with accelerator.skip_first_batches"
            )
        if self._step is None:
            self._step = self._open_step(current)
        elif self._read_learning_rates() != self._learning_rates:
            self._refuse_schedule()
        for other in self._iterations[:-1]:
            other.has_seen_other_training = True
        iteration.has_begun = True
        self._accelerator.sync_gradients = current.is_last_round
        self._step.begin_round()

    def backward(self, loss: torch.Tensor, run_backward: Callable[[], None]) -> None:
        """Collective. Ends the micro-batch, and the step too if this is its last round."""
        iteration, step = self._training_iteration("accelerator.backward"), self._step
        if iteration.has_ended:
            raise bad_input(
                "accelerator.backward was called twice for one batch, but the first call ends its"
                " micro-batch; add the losses, or use distinit.torch.GradientSum for several passes"
            )
        if step is None or not iteration.has_begun:
            raise bad_input(
                "distinit has not seen this micro-batch begin; prepare the model, and put the"
                " forward pass and the backward pass inside accelerator.accumulate(model)"
            )
        current, iteration.has_ended = iteration.current, True
        try:
            if current.leaf is not None:
                run_backward()
            step.end_round(loss)
            if not current.is_last_round:
                return
            self.step_loss = step.finish()
        except BaseException:
            self.abandon_step()
            raise
        assert self._training is not None
        self._training.audit(self.steps_done)
        self._step, self.has_unused_gradients = None, bool(self._accelerator._optimizers)
        self.steps_done += 1
        for loader in self._accelerator._dataloaders:
            loader.note_step(is_own=loader is current.loader)

    def abandon_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.abandon()
            self._accelerator.sync_gradients = True

    # Gathering

    def pass_to_gather(self, *, is_for_metrics: bool) -> Pass | None:
        """The pass whose round a gather covers, or None if it takes a value from every rank."""
        follows_dummies = self._follows_dummies and not (
            is_for_metrics and self._has_gathered_dummies and self._iterations
        )
        if self._iterations and not follows_dummies:
            iteration = self._iterations[-1]
            iteration.current.settle(is_training=False)
            if is_for_metrics or not iteration.current.is_training:
                iteration.has_gathered = True
                return iteration.current
        self.check_collective_of_all_ranks("gather_for_metrics" if is_for_metrics else "gather")
        return None

    def check_collective_of_all_ranks(self, name: str) -> None:
        """Refuses a collective that takes one value from every rank, if that would mislead."""
        has_dummies = self._follows_dummies
        if self._iterations:
            iteration = self._iterations[-1]
            current = iteration.current
            current.settle(is_training=False)
            if not current.is_training:
                has_dummies = current.has_dummies_now
            elif not iteration.has_ended and (
                current.has_dummies_now or self.micro_batches != self._dist.size
            ):
                raise bad_input(
                    f"accelerator.{name} before the backward pass needs one rank for each"
                    " micro-batch, since the loss might use its result; call it after backward, or"
                    " log accelerator.step_loss"
                )
        if has_dummies:
            _strict.refuse(
                self._dist,
                f"this call of accelerator.{name} may count some samples twice, since a rank"
                " without a batch has repeated another; gather each batch's values inside the"
                " evaluation's loop, with gather_for_metrics, and add them afterwards",
                on_all_ranks=True,
            )

    # The parts of an iteration

    @contextlib.contextmanager
    def _iteration(self, current: Pass) -> Iterator[_Iteration]:
        iteration = _Iteration(current)
        self._follows_dummies = False
        self._iterations.append(iteration)
        try:
            with iteration.hooks:
                if current.is_training is not False or len(self._iterations) > 1:
                    hook = torch.compiler.disable(functools.partial(self._on_forward, iteration))
                    for model in self._accelerator._models:
                        iteration.hooks.enter_context(
                            model.register_forward_pre_hook(hook, prepend=True)
                        )
                yield iteration
        finally:
            self._iterations.remove(iteration)

    def _on_forward(self, iteration: _Iteration, model: torch.nn.Module, _inputs: Any) -> None:
        if self._iterations[-1:] != [iteration]:
            return
        if model.training and torch.is_grad_enabled():
            self.begin_micro_batch()
        elif len(self._iterations) > 1 and self._iterations[0].has_ended:
            # The outer loop's batch has been trained on, so this one is for an evaluation.
            iteration.current.settle(is_training=False)
            iteration.has_evaluated = True

    def _training_iteration(self, caller: str) -> _Iteration:
        # A script may keep an iterator over its validation data, and take a batch now and then.
        for iteration in reversed(self._iterations):
            if iteration.current.is_training is not False or iteration is self._iterations[0]:
                return iteration
        raise bad_input(
            f"{caller} needs a batch of a prepared loader; pass the DataLoader to"
            " accelerator.prepare, and skip batches with accelerator.skip_first_batches"
        )

    def _check_iteration(self, iteration: _Iteration, watchers: list[EvaluationBuffers]) -> None:
        iteration.current.settle(is_training=False)
        if iteration.current.is_training:
            if not iteration.has_ended:
                raise bad_input(
                    "an iteration has not called accelerator.backward, so the ranks would fall out"
                    " of step. To drop a batch, multiply its loss by zero. In an evaluation, call"
                    " model.eval() or use torch.no_grad()"
                )
        elif iteration.has_seen_other_training and not (
            iteration.has_gathered or iteration.has_evaluated
        ):
            raise bad_input(
                "this loop trains on two prepared loaders at once, whose batches would be paired"
                " by the number of ranks; give one data set both kinds of sample"
            )
        elif not iteration.has_seen_other_training:
            for watcher in watchers:
                for problem in watcher.undo_writes():
                    _strict.refuse(self._dist, problem, topic="evaluation writes")

    def _open_step(self, current: Pass) -> OpenStep:
        accelerator, models = self._accelerator, self._accelerator._models
        if accelerator.gradient_accumulation_steps != self.micro_batches:
            raise bad_input(
                "gradient_accumulation_steps cannot change to"
                f" {accelerator.gradient_accumulation_steps}; make a new Accelerator for that"
            )
        if self.has_unused_gradients and any(
            parameter.grad is not None for parameter in self._module.parameters()
        ):
            _strict.refuse(
                self._dist,
                f"no optimizer has used the gradients of step {self.steps_done - 1}, which would"
                " be lost; do not accumulate by hand, but call optimizer.step() in every iteration,"
                " and give the Accelerator micro_batches",
            )
        check, self.before_next_step = self.before_next_step, None
        if check is not None:
            check()
        if self._training is None or list(self._module) != models:
            self._module = torch.nn.ModuleList(models)
            trained = models[0] if len(models) == 1 else self._module
            self._training = Training(self._dist, trained, self.micro_batches, self.max_ranks)
            announce(self._dist, current.loader.steps)
        self.training_loader = current.loader
        self._learning_rates = self._read_learning_rates()
        step = OpenStep(self._training, self._module, current, self.steps_done)
        watched = functools.partialmethod(_call_after, self._check_scheduler, LRScheduler.step)
        step.keep_open(replaced(LRScheduler, step=watched))
        return step

    def _check_scheduler(self) -> None:
        if not self._accelerator.sync_gradients:
            self._refuse_schedule()

    def _refuse_schedule(self) -> None:
        _strict.refuse(
            self._dist,
            "the learning rate's schedule has advanced within a step, so it would follow this"
            " rank's number of iterations; prepare the scheduler, or step it only if"
            " sync_gradients is true",
        )

    def _read_learning_rates(self) -> list[Any]:
        """A rate in a tensor is represented by its version, which a GPU need not be asked for."""
        rates = (
            settings.get("lr")
            for optimizer in self._accelerator._optimizers
            for settings in optimizer.param_groups
        )
        return [getattr(rate, "_version", rate) for rate in rates]


def _call_after(
    owner: object, check: Callable[[], None], method: Callable[..., Any], *rest: Any, **options: Any
) -> Any:
    check()
    return method(owner, *rest, **options)
