"""What a checkpoint needs beyond Lightning's own, for a run to go on as if it had not stopped."""

import warnings
from typing import Any

import torch
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.loops.evaluation_loop import RestartStage

from distinit import _core
from distinit._patching import require_attributes
from distinit.lightning._epoch_totals import restore_totals, totals_of
from distinit.lightning._metrics import Metrics
from distinit.torch import _manifest, _unsaved_state, _weights
from distinit.torch._loader import StepLoader, require_state

_KEY = "distinit"

# The trainer's arguments that affect the bits. A run may be extended, so its limits are not here.
_ARGUMENTS = ("gradient_clip_algorithm", "gradient_clip_val", "limit_train_batches", "precision")


class Resumption:
    """Adds distinit's part to each checkpoint, and reads it when `fit` resumes from one.

    Lightning calls the methods from `begin` to `on_train_start` in the order of their definitions.
    """

    def __init__(self) -> None:
        self.seed = 0
        self.steps: StepLoader | None = None
        self._baseline: _unsaved_state.Baseline | None = None
        # Our part of the checkpoint that was read, until training has gone on from it.
        self._saved: dict[str, Any] | None = None
        self._path = ""
        # Where in Lightning's loops the checkpoint that was read had been saved.
        self._place: str | None = None

    def begin(self, seed: int) -> None:
        """At each call of `fit`, `validate`, `test` or `predict`."""
        self.seed, self._saved, self._place = seed, None, None

    def read(self, checkpoint: dict[str, Any], path: str) -> None:
        self._saved, self._path = checkpoint.get(_KEY), path
        if self._saved is not None:
            require_state(self._saved)
            _manifest.require_readable(self._saved, path, "model_state", "totals")
            self.seed = self._saved["seed"]
            if counters := checkpoint.get("loops", {}).get("fit_loop"):
                self._place = _correct(counters)

    def note_model_as_built(self, module: torch.nn.Module) -> None:
        """Before the model's first `fit` loads a checkpoint into it, or trains it."""
        if self._baseline is None or self._baseline.module is not module:
            self._baseline = _unsaved_state.Baseline(module)

    def restore_model_state(self, trainer: Any) -> None:
        """Once the optimizer has been made for the model as it was built."""
        state = (self._saved or {}).get("model_state", {})
        _unsaved_state.restore(trainer.lightning_module, state, trainer.strategy.root_device)

    def on_train_start(self, trainer: Any, metrics: Metrics) -> None:
        """Collective. The user's hooks have run, and may have changed the model a second time."""
        self.restore_model_state(trainer)
        saved, place, self._saved, self._place = self._saved, self._place, None, None
        if saved is None or place is None or self.steps is None:
            return
        has_epoch_ended = place in ("ending an epoch", "between epochs")
        self.steps.load_state_dict(saved)
        settings = _settings_of(trainer, self.steps)
        if has_epoch_ended and trainer.reload_dataloaders_every_n_epochs:
            # The next epoch's loader may well have another size than the last one's.
            del settings["batch_size"]
        _manifest.require_same_settings(self.steps, saved, settings, self._path)
        fingerprints = saved.get(_manifest.FINGERPRINTS)
        _weights.require_loaded(
            self.steps._group, trainer.lightning_module, fingerprints, self._path
        )

        if "totals" in saved:
            restore_totals(trainer, metrics, saved["totals"], has_epoch_ended=has_epoch_ended)
        _stop_again(trainer, saved.get("stopped_by", []))
        _finish_what_was_pending(trainer, saved, place)

    def with_state(
        self, checkpoint: dict[str, Any], trainer: Any, metrics: Metrics
    ) -> dict[str, Any]:
        """Does not communicate, since only rank 0 saves."""
        module = trainer.lightning_module
        if self._saved is not None:
            # The loaded checkpoint is saved again, perhaps with other weights.
            state = dict(self._saved)
            if _manifest.MANIFEST in state:
                state |= _manifest.describe_checkpoint(state[_manifest.MANIFEST], module)
            return {**checkpoint, _KEY: state}
        if self.steps is None or self._baseline is None:
            return checkpoint
        description = _manifest.describe_checkpoint(_settings_of(trainer, self.steps), module)
        # A scheduler may still be waiting for one of them.
        last_values = trainer._logger_connector._callback_metrics
        state = {
            **self.steps.state_dict(),
            **description,
            "metrics": {name: value.detach().cpu() for name, value in last_values.items()},
        }
        if "optimizer_states" in checkpoint and self._baseline.module is module:
            fingerprints = description[_manifest.FINGERPRINTS]
            state["model_state"] = self._baseline.unsaved_state(fingerprints, lambda _: True)
            state["totals"] = totals_of(trainer, metrics)
            state["stopped_by"] = _early_stops(trainer) if trainer.should_stop else []
        return {**checkpoint, _KEY: state}


def _settings_of(trainer: Any, steps: StepLoader) -> dict[str, str]:
    values = {name: getattr(trainer, name) for name in _ARGUMENTS}
    options = {name: getattr(value, "value", value) for name, value in values.items()}
    return _manifest.settings_of(steps, trainer.lightning_module, "lightning", options)


def _early_stops(trainer: Any) -> list[str]:
    return [
        callback.state_key
        for callback in trainer.early_stopping_callbacks
        if callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED
    ]


def _stop_again(trainer: Any, stopped_by: list[str]) -> None:
    """Any other stop may be a time limit, after which the user means to go on."""
    if lasting := [key for key in _early_stops(trainer) if key in stopped_by]:
        trainer.should_stop = True
        if trainer.is_global_zero and trainer.fit_loop._can_stop_early:
            _core.notify(
                f"{lasting[0]} stopped this training at step {trainer.global_step}; to train on,"
                " remove that callback"
            )


def _finish_what_was_pending(trainer: Any, saved: dict[str, Any], place: str) -> None:
    """Lets Lightning's loops do what they still had to do when the checkpoint was saved."""
    require_attributes(trainer.fit_loop, "_restarting")
    require_attributes(trainer.fit_loop.epoch_loop.val_loop, "_restart_stage")
    trainer._logger_connector._callback_metrics.update(saved.get("metrics", {}))
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
    # With this flag, the resumed epoch would not step a ReduceLROnPlateau.
    trainer.fit_loop._restarting = False

    loop = trainer.fit_loop.epoch_loop
    if place in ("ending an epoch", "between epochs"):
        loop.restarting = False
    if place == "ending an epoch":
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    elif place == "ending a step" and loop._should_check_val_fx(trainer.fit_loop._data_fetcher):
        loop.val_loop.restarting = False
        loop.val_loop._restart_stage = RestartStage.RESTARTED_MID_EVALUATION
    elif place == "ending a step":
        loop._batches_that_stepped += 1


def _correct(counters: dict[str, Any]) -> str:
    """Returns where the checkpoint was saved.

    Lightning counts an epoch that `max_steps` cut short as finished. And with `max_steps`, or after
    an epoch's last batch, it resumes the next epoch at the old batch number.
    """
    epochs, batches = counters["epoch_progress"], counters["epoch_loop.batch_progress"]
    begun, completed = epochs["current"]["started"], epochs["total"]["completed"]
    if batches["total"]["completed"] < batches["total"]["processed"]:
        for tracker in (batches["total"], batches["current"]):
            tracker["completed"] = tracker["processed"]
        return "ending a step"
    if epochs["current"]["processed"] < begun:
        return "between steps"
    if batches["is_last_batch"] or batches["current"]["ready"] == 0:
        for tracker in epochs.values():
            tracker.update(dict.fromkeys(tracker, begun))
        return "ending an epoch" if completed < begun else "between epochs"
    for tracker in epochs.values():
        tracker.update(processed=begun - 1, completed=begun - 1)
    return "between steps"
