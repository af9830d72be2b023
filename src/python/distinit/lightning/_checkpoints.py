"""What a checkpoint needs beyond Lightning's own, for a run to go on as if it had not stopped."""

import warnings
from typing import Any

from distinit.torch._loader import StepLoader

_KEY = "distinit"


class Resumption:
    """Of one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.steps: StepLoader | None = None
        self._saved: dict[str, Any] | None = None
        self._starts_an_epoch = False

    def with_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        state = self._saved or (self.steps is not None and self.steps.state_dict())
        return {**checkpoint, _KEY: state} if state else checkpoint

    def read(self, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(_KEY)
        if self._saved is not None:
            self.seed = self._saved.get("seed", self.seed)
        if counters := checkpoint.get("loops", {}).get("fit_loop"):
            self._starts_an_epoch = _correct(counters)

    def on_train_start(self, trainer: Any) -> None:
        if self._starts_an_epoch:
            self._starts_an_epoch = trainer.fit_loop.epoch_loop.restarting = False
        if self._saved is not None and self.steps is not None:
            self.steps.load_state_dict(self._saved)
            self._saved = None
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")


def _correct(counters: dict[str, Any]) -> bool:
    """Returns whether the run goes on with a new epoch.

    Lightning counts an epoch that `max_steps` cut short as finished. And with `max_steps`, or after
    an epoch's last batch, it resumes the next epoch at the old batch number.
    """
    epochs, batches = counters["epoch_progress"], counters["epoch_loop.batch_progress"]
    begun = epochs["current"]["started"]
    has_ended = epochs["current"]["processed"] == begun
    is_in_batch_hook = batches["total"]["completed"] < batches["total"]["processed"]
    if batches["is_last_batch"] and (has_ended or is_in_batch_hook):
        counters["epoch_loop.state_dict"]["_batches_that_stepped"] += is_in_batch_hook
        batches["total"]["completed"] = batches["total"]["processed"]
        for tracker in epochs.values():
            tracker.update(dict.fromkeys(tracker, begun))
        return True
    if has_ended and batches["current"]["ready"] > 0:
        for tracker in epochs.values():
            tracker.update(processed=begun - 1, completed=begun - 1)
    return False
