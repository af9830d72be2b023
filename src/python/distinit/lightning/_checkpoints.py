"""Adds to Lightning's checkpoints what a run needs to continue as if it had never stopped."""

from typing import Any

from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from distinit import _core, _strict
from distinit._core import Context
from distinit.lightning import _loop_position
from distinit.lightning._epoch_totals import restore_totals, totals_of
from distinit.lightning._metrics import Metrics
from distinit.torch import _manifest, _unsaved_state, _weights
from distinit.torch._loader import StepLoader, require_state

_KEY = "distinit"

# The trainer's arguments that affect the bits. A run may be extended, so its limits are not here.
_ARGUMENTS = ("gradient_clip_algorithm", "gradient_clip_val", "limit_train_batches", "precision")


class Resumption:
    """Adds distinit's part to each checkpoint, and restores it when `fit` resumes from one.

    The strategy calls `begin`, `read`, `restore_tensors`, `on_train_start` and `on_loop_end` in
    that order. Restoring is spread over them because Lightning makes the optimizer and runs the
    user's start hooks in between. `with_state` is for saving.
    """

    def __init__(self, dist: Context) -> None:
        self._dist = dist
        self.seed = 0
        self.steps: StepLoader | None = None
        self.baseline = _unsaved_state.Baseline()
        # Our part of the checkpoint that was read, until training has gone on from it.
        self._saved: dict[str, Any] | None = None
        self._path = ""
        self._saved_step: int | None = None
        # Where in Lightning's loops the checkpoint that was read had been saved.
        self._save_point: _loop_position.SavePoint | None = None

    def begin(self, seed: int) -> None:
        """Starts a call of `fit`, `validate`, `test` or `predict`."""
        self.seed = seed
        self.forget_checkpoint()

    def read(self, checkpoint: dict[str, Any], path: str) -> None:
        """Takes our part of a loaded checkpoint, and corrects Lightning's counters in it."""
        self._saved, self._path = checkpoint.get(_KEY), path
        self._saved_step = checkpoint.get("global_step")
        if self._saved is not None:
            require_state(self._saved)
            _manifest.require_readable(self._saved, path, "model_state", "totals")
            self.seed = self._saved["seed"]
            if counters := checkpoint.get("loops", {}).get("fit_loop"):
                self._save_point = _loop_position.correct_counters(counters)

    def restore_tensors(self, trainer: Any) -> None:
        """Restores the unsaved tensors, once the optimizer has been made for the model as built."""
        state = (self._saved or {}).get("model_state", {})
        _unsaved_state.restore_tensors(
            trainer.lightning_module, state, trainer.strategy.root_device
        )

    def on_train_start(self, trainer: Any, metrics: Metrics) -> None:
        """Collective. Restores the rest, and verifies the model after the user's start hooks."""
        self.baseline.note_attributes()
        self._require_saved_step(trainer)
        saved, save_point = self._saved, self._save_point
        self.forget_checkpoint()
        if saved is None or save_point is None or self.steps is None:
            return
        module = trainer.lightning_module
        self.steps.load_state_dict(saved)
        settings = _settings_of(trainer, self.steps)
        if save_point.has_epoch_ended and trainer.reload_dataloaders_every_n_epochs:
            # The next epoch's loader may well have another size than the last one's.
            del settings["batch_size"]
        _manifest.require_same_settings(self._dist, saved, settings, self._path)
        _unsaved_state.restore(module, saved.get("model_state", {}), trainer.strategy.root_device)
        _weights.require_loaded(self._dist, module, saved.get(_manifest.FINGERPRINTS), self._path)

        if (in_eval_mode := saved.get("layers_in_eval_mode")) is not None:
            for path, layer in module.named_modules():
                layer.training = path not in in_eval_mode
        if "totals" in saved:
            restore_totals(
                trainer, metrics, saved["totals"], has_epoch_ended=save_point.has_epoch_ended
            )
        trainer._logger_connector._callback_metrics.update(saved.get("metrics", {}))
        _stop_again(trainer, saved.get("stopped_by", []))
        if not save_point.has_epoch_ended:
            _loop_position.resume_weight_averaging(self._dist, trainer)
        _loop_position.finish_what_was_pending(trainer, save_point)

    def on_loop_end(self, trainer: Any) -> None:
        """If the checkpoint's run was finished, Lightning has skipped its loop with all hooks."""
        if self._saved_step is not None:
            _loop_position.finish_weight_averaging(trainer)

    def forget_checkpoint(self) -> None:
        self._saved = self._save_point = self._saved_step = None

    def _require_saved_step(self, trainer: Any) -> None:
        if self._saved_step not in (None, trainer.global_step):
            _strict.refuse(
                self._dist,
                f"the checkpoint {self._path!r} was saved at step {self._saved_step}, but training"
                f" starts at step {trainer.global_step}, without the optimizer's state. A tuner"
                " such as LearningRateFinder does that; leave it out when you resume",
                on_all_ranks=True,
            )

    def with_state(
        self, checkpoint: dict[str, Any], trainer: Any, metrics: Metrics, sharded: dict[str, str]
    ) -> dict[str, Any]:
        """Returns `checkpoint` with our part added. Only rank 0 calls it, so it is local.

        `sharded` are the fingerprints of the sharded parameters.
        """
        module = trainer.lightning_module
        if self._saved is not None:
            # The loaded checkpoint is saved again, perhaps with other weights.
            state = dict(self._saved)
            if _manifest.MANIFEST in state:
                fingerprints = _weights.fingerprints_of(module, sharded)
                state |= _manifest.describe_checkpoint(state[_manifest.MANIFEST], fingerprints)
            return {**checkpoint, _KEY: state}
        if self.steps is None or self.baseline.module is None:
            return checkpoint
        fingerprints = _weights.fingerprints_of(module, sharded)
        description = _manifest.describe_checkpoint(_settings_of(trainer, self.steps), fingerprints)
        # A scheduler may still have to read one of the logged values.
        last_values = trainer._logger_connector._callback_metrics
        state = {
            **self.steps.state_dict(),
            **description,
            "metrics": {name: value.detach().cpu() for name, value in last_values.items()},
        }
        if "optimizer_states" in checkpoint and self.baseline.module is module:
            state["model_state"] = self.baseline.unsaved_state(
                fingerprints, is_saved=lambda _: True
            )
            state["layers_in_eval_mode"] = _layers_in_eval_mode(trainer)
            if trainer.state.stage is None:
                # After `fit`, the script may have frozen the model for inference.
                state["model_state"].pop("requires_grad", None)
            state["totals"] = totals_of(trainer, metrics)
            state["stopped_by"] = _early_stops(trainer) if trainer.should_stop else []
        return {**checkpoint, _KEY: state}


def _settings_of(trainer: Any, steps: StepLoader) -> dict[str, str]:
    options = {name: getattr(trainer, name) for name in _ARGUMENTS}
    return _manifest.settings_of(steps, trainer.lightning_module, "lightning", options)


def _layers_in_eval_mode(trainer: Any) -> list[str] | None:
    """The layers that the next training step will find in evaluation mode; None if unknown."""
    if trainer.state.fn != "fit" or trainer.state.stage is None:
        return None
    modes = {path: layer.training for path, layer in trainer.lightning_module.named_modules()}
    if trainer.validating:
        modes = trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
    # A hook may have switched the whole model for a moment, to generate or to export.
    return [path for path, trains in modes.items() if not trains] if modes.get("") else None


def _early_stops(trainer: Any) -> list[str]:
    return [
        callback.state_key
        for callback in trainer.early_stopping_callbacks
        if callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED
    ]


def _stop_again(trainer: Any, stopped_by: list[str]) -> None:
    """Stops a run that early stopping had ended. After any other stop, training continues."""
    if lasting := [key for key in _early_stops(trainer) if key in stopped_by]:
        trainer.should_stop = True
        if trainer.is_global_zero and trainer.fit_loop._can_stop_early:
            _core.notify(
                f"{lasting[0]} stopped this training at step {trainer.global_step}; to train on,"
                " remove that callback"
            )
