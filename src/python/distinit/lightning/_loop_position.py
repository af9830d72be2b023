"""Puts Lightning's loops back where they were when a checkpoint was saved."""

import enum
import warnings
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loops.evaluation_loop import RestartStage

from distinit import _strict
from distinit._core import Group


class SavePoint(enum.Enum):
    """Where in Lightning's loops a checkpoint was saved."""

    ENDING_A_STEP = enum.auto()
    BETWEEN_STEPS = enum.auto()
    ENDING_AN_EPOCH = enum.auto()
    BETWEEN_EPOCHS = enum.auto()

    @property
    def has_epoch_ended(self) -> bool:
        return self in (SavePoint.ENDING_AN_EPOCH, SavePoint.BETWEEN_EPOCHS)


def finish_what_was_pending(trainer: Any, save_point: SavePoint) -> None:
    """Lets Lightning's loops do what they still had to do when the checkpoint was saved."""
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
    # With this flag, the resumed epoch would not step a ReduceLROnPlateau.
    trainer.fit_loop._restarting = False

    loop = trainer.fit_loop.epoch_loop
    if save_point.has_epoch_ended:
        loop.restarting = False
    else:
        # Lightning would take the next batch for the epoch's first, and reset the logged totals.
        trainer._logger_connector._first_loop_iter = False
    if save_point is SavePoint.ENDING_AN_EPOCH:
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    elif save_point is SavePoint.ENDING_A_STEP and loop._should_check_val_fx(
        trainer.fit_loop._data_fetcher
    ):
        loop.val_loop.restarting = False
        loop.val_loop._restart_stage = RestartStage.RESTARTED_MID_EVALUATION
    elif save_point is SavePoint.ENDING_A_STEP:
        loop._batches_that_stepped += 1


def correct_counters(counters: dict[str, Any]) -> SavePoint:
    """Corrects a checkpoint's loop counters in place, and returns where it was saved.

    Lightning counts an epoch that `max_steps` cut short as finished. And with `max_steps`, or after
    an epoch's last batch, it would resume the next epoch at the old batch number.

    A batch or an epoch is counted as ready, started, processed and completed, in that order. A
    checkpoint that is saved in an end hook has it processed, but not completed.
    """
    epochs, batches = counters["epoch_progress"], counters["epoch_loop.batch_progress"]
    begun, completed = epochs["current"]["started"], epochs["total"]["completed"]
    if batches["total"]["completed"] < batches["total"]["processed"]:
        for tracker in (batches["total"], batches["current"]):
            tracker["completed"] = tracker["processed"]
        return SavePoint.ENDING_A_STEP
    if epochs["current"]["processed"] < begun:
        return SavePoint.BETWEEN_STEPS
    if batches["is_last_batch"] or batches["current"]["ready"] == 0:
        for tracker in epochs.values():
            tracker.update(dict.fromkeys(tracker, begun))
        return SavePoint.ENDING_AN_EPOCH if completed < begun else SavePoint.BETWEEN_EPOCHS
    for tracker in epochs.values():
        tracker.update(processed=begun - 1, completed=begun - 1)
    return SavePoint.BETWEEN_STEPS


def resume_weight_averaging(group: Group, trainer: Any) -> None:
    """Resumes SWA in mid-epoch. That callback installs its scheduler only as an epoch starts."""
    for callback in trainer.callbacks:
        if not isinstance(callback, StochasticWeightAveraging):
            continue
        if trainer.current_epoch > callback.swa_end:
            _strict.refuse(
                group,
                "StochasticWeightAveraging cannot resume within its last epoch, which only updates"
                " BatchNorm; resume from the end of the epoch before",
                on_all_ranks=True,
            )
            continue
        groups = trainer.optimizers[0].param_groups
        rates = [settings["lr"] for settings in groups]
        # The callback knows that it has averaged this epoch's weights already.
        callback.on_train_epoch_start(trainer, trainer.lightning_module)
        for settings, rate in zip(groups, rates, strict=True):
            settings["lr"] = rate


def finish_weight_averaging(trainer: Any) -> None:
    """Copies averaged weights into the model, as the end of the saved training did."""
    for callback in trainer.callbacks:
        # With BatchNorm, SWA trains one more epoch, and has copied the weights before that.
        is_swa = isinstance(callback, StochasticWeightAveraging)
        if isinstance(callback, WeightAveraging) or (
            is_swa and trainer.current_epoch <= callback.swa_end + 1
        ):
            callback.on_train_end(trainer, trainer.lightning_module)
