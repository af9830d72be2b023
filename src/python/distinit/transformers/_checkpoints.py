"""Saves Trainer's checkpoints, and resumes from one as if the run had never stopped."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer

from distinit import _atomic_files, _core
from distinit._collectives import broadcast_object, on_every_rank
from distinit._patching import replaced
from distinit.torch import _manifest, _unsaved_state, _weights
from distinit.torch._loader import StepLoader
from distinit.torch._sharding import storage, units, whole_state
from distinit.transformers import _folders, _sharded_files
from distinit.transformers._additions import Additions
from distinit.transformers._callbacks import Callbacks
from distinit.transformers._loading import Resumed
from distinit.transformers._progress import Progress
from distinit.transformers._saving import CheckpointAdditions, save_atomically

# The arguments that affect the bits. The learning rate and its like are in the optimizer's state.
# A run may be extended, so max_steps and num_train_epochs are not among them.
_ARGUMENTS = (
    "bf16",
    "data_seed",
    "dataloader_drop_last",
    "fp16",
    "label_smoothing_factor",
    "lr_scheduler_kwargs",
    "lr_scheduler_type",
    "max_grad_norm",
    "neftune_noise_alpha",
    "optim",
    "optim_args",
    "torch_compile",
    "torch_compile_backend",
    "torch_compile_mode",
    "train_sampling_strategy",
    "use_liger_kernel",
    "warmup_steps",
)


class Checkpoints:
    """Saves and restores distinit's part of the checkpoints, during one call of `train()`.

    A resume calls `load_position`, `before_training` and `after_start_hooks` in that order.
    Restoring is spread over them because Trainer makes the optimizer and runs `on_train_begin` in
    between. `resumed` is None for a new run. All methods are collective.
    """

    def __init__(
        self,
        trainer: Trainer,
        steps: StepLoader,
        baseline: _unsaved_state.Baseline,
        additions: Additions,
        resumed: Resumed | None,
    ) -> None:
        self.progress = Progress()
        self.callbacks = Callbacks(trainer)
        self._trainer = trainer
        self._steps = steps
        self._dist = _core.context_of(steps._group)
        self._baseline = baseline
        self._additions = additions
        self._resumed = resumed
        self._has_saved = False

    def in_place(self) -> contextlib.AbstractContextManager[None]:
        """Replaces Trainer's methods for the optimizer's state, which may be sharded."""
        trainer, stock_load = self._trainer, Trainer._load_optimizer_and_scheduler
        is_sharded = units.is_sharded(trainer.model)
        has_shards = self._resumed is not None and _folders.has_shards(
            self._resumed.state, _sharded_files.OPTIMIZER_FOLDER
        )

        def load(own: Trainer, checkpoint: str) -> None:
            if has_shards:
                _sharded_files.load_optimizer_and_scheduler(self._dist, own, Path(checkpoint))
            else:
                stock_load(own, checkpoint)
                whole_state.split_optimizer_state(own.optimizer)

        methods: dict[str, Any] = {}
        if is_sharded or has_shards:
            methods["_load_optimizer_and_scheduler"] = load
        if is_sharded:
            methods["_save_optimizer_and_scheduler"] = _sharded_files.save_scheduler
        # The stock class is patched, so that a subclass's methods still run.
        return replaced(Trainer, **methods)

    def save(self, folder: Path, save_stock_files: Callable[[], None]) -> None:
        """Writes `folder` atomically, with Trainer's files from `save_stock_files` and ours."""
        trainer, state = self._trainer, self._trainer.state
        best = state.best_model_checkpoint
        if not self._has_saved:
            self._has_saved = True
            clean_up = functools.partial(_atomic_files.remove_partial_writes, folder.parent)
            on_every_rank(self._dist, clean_up, name="the removal of partial checkpoints")

        sharded = _weights.sharded_fingerprints_of(trainer.model)

        def add_shards(staged: Path) -> None:
            if sharded:
                _sharded_files.save(self._dist, trainer, self._baseline, sharded, staged)

        def correct_state() -> None:
            # Trainer records the best step's folder only if that exists, and the new folder is
            # still staged. A checkpoint that a signal has caused must never become the best.
            if state.best_global_step in self.progress.unscheduled_steps:
                state.best_model_checkpoint = best
            elif state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(folder)

        def add_files(staged: Path) -> None:
            _folders.write_trainer_state(staged, self._additions.state_dict())
            _folders.write_additions(staged, self._state_dict(sharded), self._baseline)

        # Every rank has the same generators, and the stock method writes on all ranks.
        save_generators = trainer._save_rng_state if trainer.args.should_save else lambda _: None
        additions = CheckpointAdditions(add_shards, correct_state, add_files)
        with replaced(trainer, _save_rng_state=save_generators):
            save_atomically(self._dist, trainer, folder, save_stock_files, additions)
        self._share_best_checkpoint()

    def load_position(self) -> None:
        """Checks the manifest and restores the loader, after Trainer has read its own state."""
        assert self._resumed is not None
        saved, folder = self._resumed.state, self._resumed.folder
        if saved:
            _manifest.require_same_settings(self._dist, saved, self._settings(), str(folder))
            self._steps.load_state_dict(saved)
        self.progress = Progress.from_state(saved.get("progress"), self._trainer.state.global_step)
        self._share_best_checkpoint()

    def before_training(self) -> None:
        """Restores losses, callbacks and tensors, once Trainer has made the optimizer."""
        trainer = self._trainer
        if units.is_sharded(trainer.model) and trainer.args.save_strategy != "no":
            storage.require_shared(self._dist, Path(trainer.args.output_dir))
        self.progress.restore_losses(trainer)
        if self._resumed is not None:
            self.callbacks.restore(self.progress.callbacks)
            self._additions.load_state_dict(
                _folders.read_trainer_state(self._resumed.folder, self._resumed.state)
            )
            _unsaved_state.restore_tensors(trainer.model, self._unsaved, trainer.args.device)

    def after_start_hooks(self) -> None:
        """Restores and verifies the state again, since `on_train_begin` may have changed it."""
        self._baseline.note_attributes()
        if self._resumed is not None:
            self._restore_state()
            self._verify_weights(self._resumed)

    @contextlib.contextmanager
    def changes_undone(self) -> Iterator[None]:
        """Undoes what callbacks do in an event that the saved run had seen already.

        Callbacks may need the call again, but the checkpoint has its effect on the training.
        """
        assert self._resumed is not None
        trainer, groups = self._trainer, self._trainer.optimizer.param_groups
        settings = [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in groups
        ]
        fingerprints = _weights.fingerprints_of(trainer.model)
        yield
        if _manifest.FINGERPRINTS not in self._resumed.state:
            # Such a checkpoint has too little to restore, so the event's effect stays.
            return
        for group, saved in zip(groups, settings, strict=False):
            group.update(saved)
        own_change = _weights.fingerprints_of(trainer.model) != fingerprints
        if has_changed := broadcast_object(self._dist, own_change, name="on_epoch_begin"):
            trainer._load_from_checkpoint(str(self._resumed.folder))
        self._restore_state()
        if has_changed:
            self._verify_weights(self._resumed)

    @functools.cached_property
    def _unsaved(self) -> dict[str, Any]:
        assert self._resumed is not None
        return _folders.read_unsaved_state(self._resumed.folder, self._resumed.state)

    def _restore_state(self) -> None:
        self.callbacks.restore(self.progress.callbacks)
        _unsaved_state.restore(self._trainer.model, self._unsaved, self._trainer.args.device)

    def _verify_weights(self, resumed: Resumed) -> None:
        saved = resumed.state.get(_manifest.FINGERPRINTS)
        _weights.require_loaded(self._dist, self._trainer.model, saved, str(resumed.folder))

    def is_finished(self) -> bool:
        """Whether the saved run had taken its last step."""
        state = self._trainer.state
        stopped_by = self.callbacks.lasting_stop(self.progress.callbacks)
        if stopped_by and self._dist.rank == 0:
            _core.notify(
                f"{stopped_by} stopped this training at step {state.global_step}; to train on,"
                " change its arguments or remove it"
            )
        return stopped_by is not None or state.global_step >= state.max_steps

    def _state_dict(self, sharded_fingerprints: dict[str, str]) -> dict[str, Any]:
        trainer, position = self._trainer, self._steps.state_dict()
        if trainer.control.should_epoch_stop:
            position.update(epoch=self._steps.epoch, step=0)
        self.progress.read_losses(trainer)
        self.progress.callbacks = self.callbacks.state_dict()
        fingerprints = _weights.fingerprints_of(trainer.model, sharded_fingerprints)
        description = _manifest.describe_checkpoint(self._settings(), fingerprints)
        return {**position, "progress": dataclasses.asdict(self.progress), **description}

    def _settings(self) -> dict[str, str]:
        trainer = self._trainer
        options = {name: getattr(trainer.args, name) for name in _ARGUMENTS}
        options |= self._additions.settings
        if trainer.args.metric_for_best_model is not None:
            # It changes how that metric is rounded, and so which model counts as the best.
            options["per_device_eval_batch_size"] = trainer.args.per_device_eval_batch_size
        config = getattr(trainer.model, "config", None)
        for kernel in ("attn_implementation", "experts_implementation"):
            options[kernel] = getattr(config, f"_{kernel}", None)
        return _manifest.settings_of(self._steps, trainer.model, "transformers", options)

    def _share_best_checkpoint(self) -> None:
        """Broadcasts the best checkpoint's path, since other hosts may not see rank 0's disk."""
        state = self._trainer.state
        best = broadcast_object(self._dist, state.best_model_checkpoint, name="checkpoint")
        state.best_model_checkpoint = best
