"""Remembers which steps the spot checks have vouched for, and acts on a rank that is faulty.

A check that a device passes vouches for its earlier steps. The record lies beside the checkpoints,
since a faulty device may have spoiled one before the job's latest restart.
"""

import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from distinit import _atomic_files

_VERSION = 1
_FILE = "distinit_spot_checks.json"


class CheckpointFolder(NamedTuple):
    path: Path
    # It returns the checkpoints in that folder, each with the number of steps that it has taken.
    find: Callable[[Path], dict[Path, int]]


# Where each model's checkpoints are saved. Only the rank that saves needs an entry.
folders_of: weakref.WeakKeyDictionary[torch.nn.Module, list[CheckpointFolder]] = (
    weakref.WeakKeyDictionary()
)


class Record:
    """The first unchecked step of each device. One rank keeps it."""

    def __init__(self, module: torch.nn.Module, first_step: int) -> None:
        # The trained module may be a part of the saved one, or the other way round.
        layers = set(module.modules())
        self._folders = [
            folder
            for saved, folders in list(folders_of.items())
            if not layers.isdisjoint(saved.modules())
            for folder in folders
        ]
        self._first_step = first_step
        # The steps from `first_step` on are computed anew, so nothing vouches for them yet.
        self._unchecked = {name: min(step, first_step) for name, step in self._read().items()}

    def note_devices(self, devices: list[str]) -> None:
        self._unchecked = dict.fromkeys(devices, self._first_step) | self._unchecked
        self._write()

    def note_pass(self, devices: list[str], step: int) -> None:
        """The rest of `step` comes after the check, so it counts as unchecked."""
        self._unchecked |= dict.fromkeys(devices, step)
        self._write()

    def unchecked_since(self, device: str) -> int:
        return self._unchecked[device]

    def set_aside_checkpoints_after(self, step: int) -> list[Path]:
        """Renames those that contain that step, so that no resume finds them."""
        return [
            _atomic_files.set_aside(checkpoint, "suspect")
            for folder in self._folders
            for checkpoint, steps_taken in folder.find(folder.path).items()
            if steps_taken > step
        ]

    def _read(self) -> dict[str, int]:
        if not self._folders or not (file := self._folders[0].path / _FILE).exists():
            return {}
        try:
            return {
                name: int(step) for name, step in json.loads(file.read_bytes())["since"].items()
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            # Without the record, nothing vouches for any step.
            self._first_step = 0
            return {}

    def _write(self) -> None:
        if self._folders:
            with _atomic_files.atomic_file(self._folders[0].path / _FILE) as file:
                file.write_text(json.dumps({"version": _VERSION, "since": self._unchecked}) + "\n")
