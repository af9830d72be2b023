"""The folder of one of Trainer's checkpoints, and the files that distinit adds to it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from distinit import _atomic_files, _log, _strict
from distinit._core import Group
from distinit._errors import bad_input
from distinit.torch import _manifest
from distinit.torch._file_fingerprints import (
    damage_by_record,
    fingerprints_of_files,
    require_unchanged,
    write_record,
)
from distinit.torch._loader import require_state
from distinit.torch._unsaved_state import Baseline
from distinit.torch._weights import fingerprint_of
from distinit.transformers import _sharded_files
from distinit.transformers._renamed_weights import weight_files_in

_STATE_FILE = "distinit_state.json"
_UNSAVED_STATE_FILE = "distinit_model_state.pt"
_TRAINER_STATE_FILE = "distinit_trainer_state.pt"


def write_additions(folder: Path, state: dict[str, Any], baseline: Baseline) -> None:
    """Adds our files after Trainer has written its own. `state` includes the fingerprints."""
    fingerprints = state[_manifest.FINGERPRINTS]
    is_saved = _saved_tensors_in(folder, baseline.module, fingerprints)
    if unsaved := baseline.unsaved_state(fingerprints, is_saved):
        torch.save(unsaved, folder / _UNSAVED_STATE_FILE)
    with_tensors = [*folder.glob("*.pt"), *folder.glob("*.safetensors")]
    files = fingerprints_of_files(folder, with_tensors + _sharded_files.files_in(folder))
    write_record(folder / _STATE_FILE, {**state, "files": files}, folder.glob(TRAINER_STATE_NAME))


def read_state(folder: Path) -> dict[str, Any]:
    """Reads our state file. The result is empty for a checkpoint of the stock Trainer."""
    file = folder / _STATE_FILE
    if not file.exists():
        return {}
    try:
        state: dict[str, Any] = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise bad_input(
            f"{file} is damaged ({error}); resume from another checkpoint, or delete that file to"
            " resume by the step number alone"
        ) from error
    require_state(state)
    _manifest.require_readable(state, str(folder), "files", "progress")
    return state


def has_shards(state: dict[str, Any], part: str = _sharded_files.MODEL_FOLDER) -> bool:
    """Whether the checkpoint with our `state` was saved with that folder of shards."""
    return any(name.startswith(f"{part}/") for name in state.get("files", ()))


def write_trainer_state(folder: Path, state: dict[str, Any]) -> None:
    """Saves what a subclass keeps beside the model. Call it before `write_additions`."""
    if state:
        torch.save(state, folder / _TRAINER_STATE_FILE)


def read_trainer_state(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    return _read_if_saved(folder / _TRAINER_STATE_FILE, state)


def read_unsaved_state(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    return _read_if_saved(folder / _UNSAVED_STATE_FILE, state)


def _read_if_saved(file: Path, state: dict[str, Any]) -> dict[str, Any]:
    is_there = file.name in state.get("files", ()) and file.is_file()
    return dict(torch.load(file, map_location="cpu", weights_only=True)) if is_there else {}


def require_resumable(group: Group, folder: Path) -> None:
    """Refuses a folder whose files are not those that were saved. Does not communicate."""
    if not _is_whole(folder):
        raise bad_input(
            f"{str(folder)!r} is not a whole checkpoint, since it has no readable"
            f" {TRAINER_STATE_NAME}; resume from another one. resume_from_checkpoint=True finds the"
            " newest that is whole"
        )
    state = read_state(folder)
    require_intact(group, folder, state)
    names = state["files"] if "files" in state else [file.name for file in folder.iterdir()]
    has_optimizer = OPTIMIZER_NAME in names or has_shards(state, _sharded_files.OPTIMIZER_FOLDER)
    if not (has_optimizer and SCHEDULER_NAME in names):
        _strict.refuse(
            group,
            f"{str(folder)!r} does not have the state of the optimizer and the scheduler, so both"
            " would start afresh; resume from a checkpoint that was saved without save_only_model",
        )


def require_intact(
    group: Group, folder: Path, state: dict[str, Any], *, only_model: bool = False
) -> None:
    """Refuses a saved file that is missing or has changed."""
    files = {
        name: expected
        for name, expected in state.get("files", {}).items()
        if not only_model
        or name.endswith(".safetensors")
        or name.startswith(_sharded_files.MODEL_FOLDER)
    }
    require_unchanged(group, folder, files)


def checkpoints_in(parent: Path) -> dict[Path, int]:
    """Each with its step, the oldest first."""
    return _atomic_files.numbered_folders(parent, "checkpoint-")


def find_damage(folder: Path) -> str | None:
    """Says what is wrong with a checkpoint's files, if anything is."""
    if not _is_whole(folder):
        return f"it has no readable {TRAINER_STATE_NAME}"
    record = folder / _STATE_FILE
    return damage_by_record(record, [folder / TRAINER_STATE_NAME]) if record.exists() else None


def newest_whole_checkpoint(parent: Path) -> str | None:
    """Skips incomplete folders, which the stock Trainer leaves if it is killed in a save."""
    for folder in reversed(checkpoints_in(parent)):
        if _is_whole(folder):
            return str(folder)
        _log.warn(f"{str(folder)!r} was not written to its end, so the resume passes over it")
    return None


def _is_whole(folder: Path) -> bool:
    """Whether the folder has a readable state file, which Trainer writes last."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def _saved_tensors_in(
    folder: Path, model: torch.nn.Module, fingerprints: dict[str, str]
) -> Callable[[str], bool]:
    """Returns a function that tells by a tensor's name whether Trainer has saved it."""
    adapters = list(folder.rglob(ADAPTER_SAFE_WEIGHTS_NAME))
    if adapters and not weight_files_in(folder):
        # PEFT saves tensors under other names, so they are recognised by their values.
        saved = {
            fingerprint_of(tensor)
            for file in adapters
            for tensor in safetensors.torch.load_file(file).values()
        }
        # Buffers such as counters often have equal values.
        parameters = dict(model.named_parameters())
        return lambda name: name in parameters and fingerprints[name] in saved
    left_out = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return lambda name: name not in left_out
