"""Runs distinit's steps inside Trainer's own training loop, which sees each as one batch."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device

from distinit import _stopping, _strict
from distinit._core import Context
from distinit._frameworks import generators_kept
from distinit._patching import replaced
from distinit.accelerate._state import plain_loader, seen_as_job_of
from distinit.torch._loader import Step, StepLoader
from distinit.torch._sharding import units
from distinit.torch._spot_check_record import CheckpointFolder, folders_of
from distinit.torch._training import (
    SharedCounts,
    Training,
    announce,
    number_on,
    seed_between_micro_batches,
    seed_epoch,
)
from distinit.torch._unsaved_state import Baseline
from distinit.transformers._additions import Additions
from distinit.transformers._checkpoints import Checkpoints
from distinit.transformers._folders import checkpoints_in
from distinit.transformers._internals import looked_up_late
from distinit.transformers._loading import Resumed
from distinit.transformers._saving import atomic_removals


class Loop:
    """Adapts one call of `train()`, and is also the `DataLoader` that Trainer iterates over.

    `in_place` replaces some of the Trainer's methods during the call. The loop then gets a `Step`
    as each batch, and its `training_step` runs all of this rank's micro-batches. A checkpoint that
    was saved before its epoch had ended resumes into that epoch, even if no step of it is left. So
    the epoch's last logs, evaluation and callbacks run as they would have.
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        dist: Context,
        baseline: Baseline,
        additions: Additions,
        resumed: Resumed | None,
    ) -> None:
        self._trainer = trainer
        self._dist = dist
        self._additions = additions
        # The original methods, which may be a subclass's. They are called for each micro-batch, or
        # from the replacements.
        self._get_batch_samples = trainer.get_batch_samples
        self._training_step = trainer.training_step
        self._count_operations = trainer.floating_point_ops
        self._count_tokens = trainer._track_num_input_tokens
        self._init_state = trainer._init_training_state
        self._log_save_evaluate = trainer._maybe_log_save_evaluate
        self._save_files = looked_up_late(trainer, "_save_checkpoint")
        self._load_generators = trainer._load_rng_state
        self._finalize = trainer._finalize_training
        self._given_arguments = {
            "gradient_accumulation_steps": trainer.micro_batches,
            "eval_on_start": trainer.args.eval_on_start,
        }

        self._resumed = resumed
        # The seed of the data. A resumed run keeps the checkpoint's.
        self.seed: int = (
            resumed.state.get("seed", trainer.args.seed) if resumed else trainer.args.seed
        )
        # The sampler takes its seed from PyTorch's generator, which an earlier step has reseeded.
        with self._arguments_as_given(), generators_kept(), replaced(trainer.args, seed=self.seed):
            transformers.set_seed(self.seed)
            self._loader = trainer.get_train_dataloader()
        loader = plain_loader(self._loader)
        self._steps = StepLoader(
            dist, loader, trainer.micro_batches, seed=self.seed, max_ranks=trainer.max_ranks
        )
        self._steps._defers_comparison = True
        self._steps._deals_in_rounds = units.is_sharded(trainer.model)
        self.dataset = loader.dataset
        self._checkpoints = Checkpoints(trainer, self._steps, baseline, additions, resumed)

        # Whether the resumed run has yet to call `on_epoch_begin` for an epoch that had begun.
        self._repeats_epoch_begin = False
        # Whether the resumed run is in an epoch of which only the end is left.
        self._only_ends_epoch = False
        self._is_finished = False
        # The step of the last checkpoint, and whether this run has saved it with the optimizer.
        self._last_save = (-1, False)
        # The last step's gradient norm, which may still be on the GPU, and its learning rate.
        self._last_step: tuple[Any, Any] = (None, None)
        # The number of tokens in each of this rank's micro-batches, if that scales the loss.
        self._token_counts: dict[int, float | None] = {}
        # Whether the ranks' reports of the last step can stand in for a vote on stop signals.
        self._has_fresh_reports = False
        self._has_voted = False

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        trainer = self._trainer
        evaluates_first = trainer.args.eval_on_start and self._resumed is None
        with (
            _stopping.signals_caught(self._dist),
            atomic_removals(),
            self._checkpoints.in_place(),
            replaced(trainer.args, gradient_accumulation_steps=1, eval_on_start=evaluates_first),
            replaced(trainer.callback_handler, call_event=self._on_event),
            replaced(
                trainer,
                get_train_dataloader=lambda: self,
                get_resumed_dataloader=lambda *_: self,
                _init_training_state=self._find_start,
                get_batch_samples=self._next_step,
                training_step=self._run_step,
                floating_point_ops=lambda _: 0,
                _track_num_input_tokens=lambda _: None,
                _maybe_log_save_evaluate=self._after_step_or_epoch,
                _save_checkpoint=self._save,
                # Every step seeds the generators anew.
                _load_rng_state=lambda _: None,
                _finalize_training=self._finish,
            ),
        ):
            yield

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(() if self._only_ends_epoch else self._steps)

    def _arguments_as_given(self) -> contextlib.AbstractContextManager[None]:
        """Shows the user's code the arguments of one device that computes every micro-batch."""
        return replaced(self._trainer.args, **self._given_arguments)

    # Starting and resuming

    def _find_start(self, *arguments: Any) -> tuple[int, int]:
        """Returns the first epoch, and the number of its steps that are done.

        Trainer's own division is wrong for a stream, and after an epoch that was cut short.
        """
        epoch, step = self._init_state(*arguments)
        if self._resumed is None:
            return 0, 0
        trainer, checkpoints, saved = self._trainer, self._checkpoints, self._resumed.state
        checkpoints.load_position()
        epoch, step = saved.get("epoch", epoch), saved.get("step", step)
        self._is_finished = checkpoints.is_finished()
        if trainer.state.global_step not in checkpoints.progress.unscheduled_steps:
            self._last_save = trainer.state.global_step, False
        open_epoch = checkpoints.progress.open_epoch
        if trainer.args.ignore_data_skip:
            if step > 0:
                _strict.refuse(
                    self._dist,
                    "with ignore_data_skip, the resumed run would repeat the samples of the epoch's"
                    " first steps; leave it off, since distinit skips them without loading them",
                    on_all_ranks=True,
                )
            step, open_epoch = 0, None
        self._steps._seek(epoch, step)

        if open_epoch is not None:
            self._only_ends_epoch = self._is_finished or open_epoch[0] < epoch
            epoch, step = open_epoch
        elif self._is_finished:
            epoch, step = trainer.state.num_train_epochs, 0
        self._repeats_epoch_begin = step > 0
        return epoch, step

    def _on_event(self, event: str, *arguments: Any, **options: Any) -> Any:
        """Calls the callbacks for one event, with distinit's own work before and after them."""
        trainer, checkpoints = self._trainer, self._checkpoints
        repeated: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if event == "on_train_begin":
            checkpoints.before_training()
            self._training = Training(
                self._dist, trainer.model, trainer.micro_batches, self._steps.max_ranks
            )
            folder = CheckpointFolder(self._folder_of_step(None).parent, checkpoints_in)
            folders_of[trainer.model] = [folder]
            trainer.callback_handler.train_dataloader = self._loader
            announce(self._dist, self._steps, self._additions.batch_size)
        elif event == "on_epoch_begin":
            seed_epoch(self._dist, self.seed, self._steps.epoch)
            if self._repeats_epoch_begin:
                self._repeats_epoch_begin, repeated = False, checkpoints.changes_undone()
        elif event == "on_epoch_end":
            checkpoints.progress.open_epoch = None
            if self._only_ends_epoch:
                self._return_to_saved_moment()
        with repeated, self._arguments_as_given(), seen_as_job_of(self._dist.size):
            control = checkpoints.callbacks.call(event, *arguments, **options)
        if event == "on_optimizer_step":
            self._training.audit(trainer.state.global_step)
        elif event == "on_train_begin":
            checkpoints.after_start_hooks()
            control.should_training_stop |= self._is_finished
        return control

    def _return_to_saved_moment(self) -> None:
        """Gives the end of the epoch the generators, mode and flags that its last step had left."""
        assert self._resumed is not None
        self._only_ends_epoch = False
        self._load_generators(str(self._resumed.folder))
        if self._checkpoints.progress.follows_evaluation:
            self._trainer.model.eval()
        control = self._trainer.control
        control.should_log = control.should_evaluate = control.should_save = False

    def _finish(self, *arguments: Any, **options: Any) -> Any:
        finalize = functools.partial(self._finalize, *arguments, **options)
        return self._checkpoints.progress.finish(self._trainer, finalize)

    # Saving

    def _after_step_or_epoch(
        self, loss: Any, grad_norm: Any, model: Any, trial: Any, *arguments: Any, **options: Any
    ) -> None:
        """Logs, evaluates and saves as the arguments say. After a signal, it saves and exits."""
        trainer, progress = self._trainer, self._checkpoints.progress
        if options.get("learning_rate") is None:
            # The epoch's last step ran before the resume.
            grad_norm, options["learning_rate"] = progress.grad_norm, progress.learning_rate
        self._last_step = grad_norm, options["learning_rate"]
        is_slow = trainer.control.should_evaluate or trainer.control.should_save
        self._log_save_evaluate(loss, grad_norm, model, trial, *arguments, **options)
        if not self._has_stop_signal(is_slow) or trainer.control.should_training_stop:
            return
        step = trainer.state.global_step
        if self._last_save != (step, True):
            with replaced(trainer.args, save_only_model=False):
                self._save(model, trial, is_scheduled=self._last_save[0] == step)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        advice = f"train(resume_from_checkpoint={str(self._folder_of_step(trial))!r})"
        _stopping.exit_after_saving(self._dist, advice)

    def _has_stop_signal(self, is_after_slow_work: bool) -> bool:
        """Collective. The ranks vote, unless their reports have just shown that none has one."""
        are_reports_fresh, self._has_fresh_reports = (
            self._has_fresh_reports and not is_after_slow_work,
            False,
        )
        # The first vote also warns if the job would not survive a signal.
        if are_reports_fresh and self._has_voted and not self._training.has_seen_stop_signal:
            return False
        self._has_voted = True
        return _stopping.should_stop(self._dist)

    def _save(self, model: Any, trial: Any, *, is_scheduled: bool = True) -> None:
        trainer, progress = self._trainer, self._checkpoints.progress
        step = trainer.state.global_step
        progress.follows_evaluation = not trainer.model.training
        progress.note_save(step, *self._last_step, is_scheduled=is_scheduled)
        with seen_as_job_of(1), self._arguments_as_given():
            save_files = functools.partial(self._save_files, model, trial)
            self._checkpoints.save(self._folder_of_step(trial), save_files)
        self._last_save = step, not trainer.args.save_only_model

    def _folder_of_step(self, trial: Any) -> Path:
        trainer = self._trainer
        return Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")

    # A step

    def _next_step(
        self, steps: Iterator[Step], _count: int, device: torch.device
    ) -> tuple[list[Step], None]:
        """Returns the next step in a list. The ranks add up its tokens only as the step begins."""
        step = next(steps, None)
        if step is None:
            return [], None
        self._checkpoints.progress.open_epoch = [step.epoch, step._share.index + 1]
        # The stock method needs the device only for its count, which would make the host wait.
        if (
            getattr(self._get_batch_samples, "__func__", None)
            is transformers.Trainer.get_batch_samples
        ):
            device = torch.device("cpu")
        self._token_counts = {}
        for leaf, batch in step._by_leaf():
            [step._batches[leaf]], count = self._get_batch_samples(iter([batch]), 1, device)
            self._token_counts[leaf] = None if count is None else float(count)
        seed_between_micro_batches(step)
        return [step], None

    def _run_step(self, model: torch.nn.Module, step: Step, _tokens: None) -> torch.Tensor:
        """Runs this rank's micro-batches, and returns the sum of all ranks' losses."""
        trainer = self._trainer
        state, device = trainer.state, trainer.args.device
        tokens: torch.Tensor | None = None

        def add_tokens(counts: list[float | None]) -> None:
            nonlocal tokens
            if None not in counts:
                tokens = number_on(device, sum(filter(None, counts), 0.0))

        def compute(leaf: int, batch: Any) -> tuple[torch.Tensor, tuple[Any, ...]]:
            batch = send_to_device(batch, device)
            with self._additions.merged.recording() as changes:
                loss = self._training_step(model, batch, tokens)
            with replaced(state, num_input_tokens_seen=0):
                self._count_tokens(batch)
                work = float(self._count_operations(batch)), state.num_input_tokens_seen
            if leaf < step.size - 1 and not self._training.is_repeat:
                # This bypasses `_on_event`, which would show callbacks the whole job inside a
                # micro-batch.
                handler = trainer.callback_handler
                type(handler).call_event(
                    handler, "on_substep_end", trainer.args, state, trainer.control
                )
            flags = [flag for flag, is_set in vars(trainer.control).items() if is_set]
            return loss, (*work, flags, changes)

        # A rank without a micro-batch does not reach the lines of training_step that do this.
        if not _are_plainly_training(self._training.layers):
            model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        trainer.current_gradient_accumulation_steps = step.size
        with self._arguments_as_given(), self._additions.around_step(step):
            losses, results = self._training.run(
                step, state.global_step, compute, SharedCounts(self._token_counts, add_tokens)
            )
        self._has_fresh_reports = True
        for operations, seen, flags, changes in results:
            self._additions.merged.apply(changes)
            trainer.current_flos += operations
            state.num_input_tokens_seen += seen
            vars(trainer.control).update(dict.fromkeys(flags, True))
        return number_on(device, sum(losses))


def _are_plainly_training(layers: list[torch.nn.Module]) -> bool:
    """Whether `train()` would change nothing. It is slow, but a user's own may do more."""
    plain = (torch.nn.Module.train, transformers.PreTrainedModel.train)
    return all(
        layer.training and getattr(layer.train, "__func__", None) in plain for layer in layers
    )
