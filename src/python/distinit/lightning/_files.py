"""Writes and removes Lightning's checkpoints so that a kill always leaves a complete one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from distinit._atomic_files import atomic_file, remove_atomically


class AtomicFileIO(TorchCheckpointIO):
    """Saves by renaming. Lightning's own class may copy the new file over the old one."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        file_system, local_path = fsspec.url_to_fs(str(path))
        # An object store shows an upload only when it is complete.
        if storage_options is not None or not isinstance(file_system, LocalFileSystem):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with atomic_file(Path(local_path)) as written, written.open("wb") as file:
            torch.save(checkpoint, file)

    def remove_checkpoint(self, path: str | Path) -> None:
        # The checkpoint of a sharded model is a folder.
        if Path(path).is_dir() and not Path(path).is_symlink():
            remove_atomically(path)
        else:
            super().remove_checkpoint(path)


def after_pending_saves(io: CheckpointIO, remove: Callable[[], None]) -> None:
    """Calls `remove` for an old checkpoint only after the background saves have succeeded."""
    if not isinstance(io, AsyncCheckpointIO) or io._executor is None:
        remove()
        return

    def remove_unless_a_save_failed() -> None:
        if io._error is None:
            remove()

    # The executor has one thread, so it keeps the order.
    io._executor.submit(remove_unless_a_save_failed)
