"""Fingerprints of a checkpoint's files. PyTorch and safetensors load a damaged one in silence."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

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


def write_record(record: Path, content: Mapping[str, Any], texts: Iterable[Path] = ()) -> None:
    """Writes a JSON file that lists its folder's "files". Its checksum covers it and `texts`.

    Only `damage_by_record` tests that checksum, since a user may edit such files on purpose.
    """
    checksum = _checksum_of(json.loads(json.dumps(content)), texts)
    record.write_text(json.dumps({**content, "checksum": checksum}, indent=2) + "\n")


def damage_by_record(record: Path, texts: Iterable[Path] = ()) -> str | None:
    """Says what is wrong with the folder that `write_record` has described, if anything."""
    try:
        content = json.loads(record.read_bytes())
        saved, checksum = dict(content.get("files", {})), content.pop("checksum", None)
    except (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError):
        return f"{str(record)!r} is missing or unreadable"
    if checksum not in (None, _checksum_of(content, texts)):
        return f"a JSON file in {str(record.parent)!r} has changed since it was saved"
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


def _checksum_of(content: Mapping[str, Any], texts: Iterable[Path]) -> str:
    return fingerprint(json.dumps([content, *map(_fingerprint_of, texts)]).encode())


def _fingerprint_of(file: Path) -> str:
    # An empty file cannot be mapped.
    return fingerprint(numpy.memmap(file, mode="r") if file.stat().st_size else b"")
