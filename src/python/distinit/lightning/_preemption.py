"""Saves and exits at a signal."""

from typing import Any

from lightning.pytorch import Callback

from distinit import _stopping
from distinit._core import Context


class Preemption(Callback):
    """It saves where `ModelCheckpoint` does, from where a run can go on exactly."""

    def __init__(self, dist: Context) -> None:
        self._dist = dist

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if not _stopping.should_stop(self._dist) or _is_last_step(trainer):
            return
        # Rank 0's folder counts, since hosts may not share one.
        own = trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)
        path = trainer.strategy.broadcast(own)
        trainer.save_checkpoint(path)
        _stopping.exit_after_saving(self._dist, f"fit(..., ckpt_path={path!r})")


def _is_last_step(trainer: Any) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(
        trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch)
    )
