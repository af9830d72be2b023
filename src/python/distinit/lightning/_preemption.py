"""Saves and exits at a stop signal, and finds that checkpoint when Slurm requeues the job."""

import itertools
import os
from pathlib import Path
from typing import Any

from distinit import _stopping
from distinit._atomic_files import atomic_file
from distinit._collectives import broadcast_object
from distinit._core import Context
from distinit.lightning._search import folders_of

# Counts the script's calls of `fit`, with all its trainers.
_fits = itertools.count(1)


class Requeue:
    """Lets a requeued Slurm job resume the checkpoint that it saved before, and no other.

    A small pointer file holds the checkpoint's path. The file's name contains the job's id and the
    number of the call of `fit`.
    """

    def __init__(self, dist: Context) -> None:
        self._dist = dist
        self._pointer: Path | None = None
        # Whether `fit` has `ckpt_path="auto"`, which searches only the callbacks' folders.
        self.is_automatic = False

    def begin_fit(self, trainer: Any) -> str | None:
        """Collective. Returns the checkpoint that this `fit` saved before the requeue, if any."""
        job, fit = os.environ.get("SLURM_JOB_ID", ""), next(_fits)
        self._pointer, path = None, None
        if job.isdecimal() and self._dist.rank == 0 and "://" not in trainer.default_root_dir:
            self._pointer = Path(trainer.default_root_dir, f"distinit_job_{job}_fit_{fit}.txt")
            if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and self._pointer.exists():
                path = os.fsdecode(self._pointer.read_bytes())
        return broadcast_object(self._dist, path, name="the checkpoint of a requeued job")

    def point_to(self, checkpoint: str) -> None:
        if self._pointer is not None:
            with atomic_file(self._pointer) as written:
                written.write_bytes(os.fsencode(checkpoint))


def stop_if_signalled(dist: Context, trainer: Any, requeue: Requeue) -> None:
    """Collective, at the end of a step. After a signal, it saves a checkpoint and exits."""
    if not _stopping.should_stop(dist) or _is_last_step(trainer):
        return
    # Rank 0's folder counts, since hosts may not share one.
    folder = folders_of(trainer)[0] if requeue.is_automatic else trainer.default_root_dir
    local_path = trainer._checkpoint_connector.hpc_save_path(folder)
    path = trainer.strategy.broadcast(local_path)
    trainer.save_checkpoint(path)
    requeue.point_to(path)
    # The resumed run will not give the loggers this step's values.
    trainer._logger_connector.update_train_step_metrics()
    _stopping.exit_after_saving(dist, f"fit(..., ckpt_path={path!r})")


def _is_last_step(trainer: Any) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(
        trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch)
    )
