"""Fingerprints of a checkpoint's files. PyTorch and safetensors load a damaged one in silence."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy

from distinit import _strict
from distinit._audit import fingerprint
from distinit._core import Group


def fingerprints_of_files(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """The keys are paths within `folder`."""
    return {str(file.relative_to(folder)): _fingerprint_of(file) for file in sorted(files)}


def require_unchanged(group: Group, folder: Path, saved: Mapping[str, str]) -> None:
    """Refuses a file that is missing or has changed. Does not communicate."""
    for name, expected in saved.items():
        file = folder / name
        if not (file.is_file() and _fingerprint_of(file) == expected):
            problem = "has changed since it was saved" if file.is_file() else "is missing"
            _strict.refuse(group, f"{str(file)!r} {problem}; use another checkpoint")


def _fingerprint_of(file: Path) -> str:
    # An empty file cannot be mapped.
    return fingerprint(numpy.memmap(file, mode="r") if file.stat().st_size else b"")
