"""Finds a trainer's checkpoints, for `ckpt_path="auto"` and for spot checks."""

import functools
import itertools
import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from distinit import _atomic_files
from distinit._errors import bad_input
from distinit.lightning._sharding import SHARDS_FOLDER
from distinit.torch._file_fingerprints import newest_undamaged
from distinit.torch._sharding import storage
from distinit.torch._spot_check_record import CheckpointFolder

_READ_ERRORS = (zipfile.BadZipFile, zlib.error, FileNotFoundError, EOFError, ValueError)


def folders_of(trainer: Any) -> list[Path]:
    """The local folders in which its callbacks save checkpoints that a run can resume from."""
    return list(dict.fromkeys(folder.path for folder in searches_of(trainer)))


def searches_of(trainer: Any) -> list[CheckpointFolder]:
    """Each of those callbacks' folders, with the way to find its checkpoints."""
    return [
        CheckpointFolder(Path(callback.dirpath), functools.partial(_checkpoints_in, callback))
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, ModelCheckpoint)
        and callback.dirpath
        and "://" not in str(callback.dirpath)
        and not callback.save_weights_only
    ]


def newest_checkpoint(trainer: Any) -> str | None:
    folders = searches_of(trainer)
    if not folders:
        raise bad_input(
            'ckpt_path="auto" needs a folder that stays the same from run to run; give the trainer'
            " a ModelCheckpoint with a local dirpath"
        )
    steps: dict[Path, int] = {}
    for folder in folders:
        _atomic_files.finish_replacements(folder.path)
        steps |= folder.find(folder.path)
    in_order = sorted(steps, key=lambda path: (steps[path], path.stat().st_mtime_ns))
    newest = newest_undamaged(in_order, _find_damage)
    return None if newest is None else str(newest)


def _checkpoints_in(callback: ModelCheckpoint, folder: Path) -> dict[Path, int]:
    """Each with its step. Links and files without an optimizer's state are left out."""
    # A slash in the file name, as in "{train/loss}", makes a subfolder.
    depths = range((callback.filename or "").count("/") + 1)
    paths = (
        path
        for depth, extension in itertools.product(depths, {".ckpt", callback.FILE_EXTENSION})
        for path in folder.glob("*/" * depth + f"*{extension}")
        if not (path.is_symlink() or _atomic_files.is_scratch(path.relative_to(folder)))
    )
    return {path: step for path in paths if (step := _step_of(path)) is not None}


def _step_of(path: Path) -> int | None:
    """Reads the pickle's values without running it. An unreadable one counts as the newest."""
    try:
        with zipfile.ZipFile(_archive_of(path)) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            operations = pickletools.genops(archive.read(name))
            values = [value for code, value, _ in operations if "PUT" not in code.name]
        step = next(b for a, b in itertools.pairwise(values) if a == "global_step")
    except (*_READ_ERRORS, StopIteration):
        return 2**63
    return step if "optimizer_states" in values and isinstance(step, int) else None


def _find_damage(path: Path) -> str | None:
    """PyTorch stores a checksum with each part of a file, but does not compare it."""
    try:
        with zipfile.ZipFile(_archive_of(path)) as archive:
            wrong = archive.testzip()
    except _READ_ERRORS as error:
        return str(error)
    if wrong:
        return f"its part {wrong!r} has changed since it was saved"
    return storage.find_damage(path / SHARDS_FOLDER) if path.is_dir() else None


def _archive_of(path: Path) -> Path:
    return path / SHARDS_FOLDER / storage.OUTLINE_FILE if path.is_dir() else path
