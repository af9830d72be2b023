"""Fingerprints of a checkpoint's files. PyTorch and safetensors load a damaged one in silence."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy

from distinit import _atomic_files, _core, _strict
from distinit._audit import fingerprint
from distinit._core import Group
from distinit._errors import printable


def fingerprints_of_files(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """The keys are paths within `folder`."""
    return {str(file.relative_to(folder)): _fingerprint_of(file) for file in sorted(files)}


def require_unchanged(group: Group, folder: Path, saved: Mapping[str, str]) -> None:
    """Refuses a file that is missing or has changed. Does not communicate."""
    for problem in _problems(folder, saved):
        _strict.refuse(group, f"{problem}; use another checkpoint")


def damage_by_record(record: Path) -> str | None:
    """Says what is wrong with a folder whose JSON file `record` lists its "files", if anything."""
    try:
        saved = dict(json.loads(record.read_bytes()).get("files", {}))
    except (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError):
        return f"{str(record)!r} is missing or unreadable"
    return next(_problems(record.parent, saved), None)


def newest_undamaged(
    checkpoints: Iterable[Path], find_damage: Callable[[Path], str | None]
) -> Path | None:
    """`checkpoints` has the oldest first. Newer ones that are damaged are renamed, and kept."""
    for checkpoint in reversed(list(checkpoints)):
        damage = find_damage(checkpoint)
        if damage is None:
            return checkpoint
        renamed = _atomic_files.set_aside(checkpoint, "damaged")
        message = f"the resume passes over a damaged checkpoint, now {str(renamed)!r}: {damage}"
        _core.alert(printable(message))
    return None


def _problems(folder: Path, saved: Mapping[str, str]) -> Iterator[str]:
    for name, expected in saved.items():
        file = folder / name
        if not file.is_file():
            yield f"{str(file)!r} is missing"
        elif _fingerprint_of(file) != expected:
            yield f"{str(file)!r} has changed since it was saved"


def _fingerprint_of(file: Path) -> str:
    # An empty file cannot be mapped.
    return fingerprint(numpy.memmap(file, mode="r") if file.stat().st_size else b"")
