"""Puts Lightning's loops back where they were when a checkpoint was saved."""

import enum
import warnings
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loops.evaluation_loop import RestartStage

from distinit import _strict
from distinit._core import Group
from distinit._patching import require_attributes


class Place(enum.Enum):
    """Where in Lightning's loops a checkpoint was saved."""

    ENDING_A_STEP = enum.auto()
    BETWEEN_STEPS = enum.auto()
    ENDING_AN_EPOCH = enum.auto()
    BETWEEN_EPOCHS = enum.auto()

    @property
    def has_epoch_ended(self) -> bool:
        return self in (Place.ENDING_AN_EPOCH, Place.BETWEEN_EPOCHS)


def finish_what_was_pending(trainer: Any, place: Place) -> None:
    """Lets Lightning's loops do what they still had to do when the checkpoint was saved."""
    require_attributes(trainer.fit_loop, "_restarting")
    require_attributes(trainer.fit_loop.epoch_loop.val_loop, "_restart_stage")
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
    # With this flag, the resumed epoch would not step a ReduceLROnPlateau.
    trainer.fit_loop._restarting = False

    loop = trainer.fit_loop.epoch_loop
    if place.has_epoch_ended:
        loop.restarting = False
    else:
        # Lightning would take the next batch for the epoch's first, and reset the logged totals.
        trainer._logger_connector._first_loop_iter = False
    if place is Place.ENDING_AN_EPOCH:
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    elif place is Place.ENDING_A_STEP and loop._should_check_val_fx(trainer.fit_loop._data_fetcher):
        loop.val_loop.restarting = False
        loop.val_loop._restart_stage = RestartStage.RESTARTED_MID_EVALUATION
    elif place is Place.ENDING_A_STEP:
        loop._batches_that_stepped += 1


def correct_counters(counters: dict[str, Any]) -> Place:
    """Returns where the checkpoint was saved.

    Lightning counts an epoch that `max_steps` cut short as finished. And with `max_steps`, or after
    an epoch's last batch, it resumes the next epoch at the old batch number.
    """
    epochs, batches = counters["epoch_progress"], counters["epoch_loop.batch_progress"]
    begun, completed = epochs["current"]["started"], epochs["total"]["completed"]
    if batches["total"]["completed"] < batches["total"]["processed"]:
        for tracker in (batches["total"], batches["current"]):
            tracker["completed"] = tracker["processed"]
        return Place.ENDING_A_STEP
    if epochs["current"]["processed"] < begun:
        return Place.BETWEEN_STEPS
    if batches["is_last_batch"] or batches["current"]["ready"] == 0:
        for tracker in epochs.values():
            tracker.update(dict.fromkeys(tracker, begun))
        return Place.ENDING_AN_EPOCH if completed < begun else Place.BETWEEN_EPOCHS
    for tracker in epochs.values():
        tracker.update(processed=begun - 1, completed=begun - 1)
    return Place.BETWEEN_STEPS


def resume_weight_averaging(group: Group, trainer: Any) -> None:
    """In mid-epoch. Lightning's callback installs its scheduler only when an epoch starts."""
    for callback in trainer.callbacks:
        if not isinstance(callback, StochasticWeightAveraging):
            continue
        if trainer.current_epoch > callback.swa_end:
            _strict.refuse_together(
                group,
                "StochasticWeightAveraging cannot resume within its last epoch, which only updates"
                " BatchNorm; resume from the end of the epoch before",
            )
            continue
        groups = trainer.optimizers[0].param_groups
        rates = [settings["lr"] for settings in groups]
        # The callback knows that it has averaged this epoch's weights already.
        callback.on_train_epoch_start(trainer, trainer.lightning_module)
        for settings, rate in zip(groups, rates, strict=True):
            settings["lr"] = rate
