"""What a checkpoint needs beyond Lightning's own, for a run to go on as if it had not stopped."""

import warnings
from typing import Any

from lightning.pytorch.loops.evaluation_loop import RestartStage

from distinit._patching import require_attributes
from distinit.torch import _manifest
from distinit.torch._loader import StepLoader, require_state

_KEY = "distinit"


class Resumption:
    def __init__(self) -> None:
        self.seed = 0
        self.steps: StepLoader | None = None
        self._saved: dict[str, Any] | None = None
        # Where in Lightning's loops the checkpoint that was read had been saved.
        self._place: str | None = None

    def begin(self, seed: int) -> None:
        """At each call of `fit`, `validate`, `test` or `predict`."""
        self.seed, self._saved, self._place = seed, None, None

    def with_state(self, checkpoint: dict[str, Any], trainer: Any) -> dict[str, Any]:
        if self._saved is not None or self.steps is None:
            return {**checkpoint, _KEY: self._saved} if self._saved else checkpoint
        # A scheduler may still be waiting for one of them.
        metrics = trainer._logger_connector._callback_metrics
        on_host = {name: value.detach().cpu() for name, value in metrics.items()}
        additions = {"metrics": on_host, _manifest.KEY: _manifest.manifest_of(self.steps)}
        return {**checkpoint, _KEY: {**self.steps.state_dict(), **additions}}

    def read(self, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(_KEY)
        if self._saved is not None:
            require_state(self._saved)
            self.seed = self._saved["seed"]
            if counters := checkpoint.get("loops", {}).get("fit_loop"):
                self._place = _correct(counters)

    def on_train_start(self, trainer: Any) -> None:
        """Lets Lightning's loops do what they still had to do when the checkpoint was saved."""
        saved, place, self._saved, self._place = self._saved, self._place, None, None
        if saved is None or place is None or self.steps is None:
            return
        _manifest.require_same_settings(self.steps._group, saved, self.steps)
        self.steps.load_state_dict(saved)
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
