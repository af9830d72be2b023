"""Reads a checkpoint, which is a file or a folder, as a manifest and entries with names."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distinit_tracer.checkpoints import shards
from distinit_tracer.checkpoints.bookkeeping import (
    LIGHTNING_KEY,
    STATE_FILE,
    TRAINER_STATE_FILE,
    is_bookkeeping,
    without_bookkeeping,
)
from distinit_tracer.checkpoints.chunks import ChunkedTensor
from distinit_tracer.checkpoints.entries import Entries, Name, content_of, entries_of
from distinit_tracer.checkpoints.errors import BadCheckpoint, reading
from distinit_tracer.files import archives, torch_format
from distinit_tracer.files.formats import read_file
from distinit_tracer.files.values import Blob, Tensor

_STATE_VERSION = 1
# `distinit diff` looks for the same suffixes, to tell a checkpoint from a trace.
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".npy", ".npz")
# A file with such a suffix may be from torch.save. Otherwise it is compared as bytes.
_AMBIGUOUS_SUFFIXES = (".bin", ".pkl")
# These hold the whole state, unsharded or sharded, so they are not part of their entries' names.
_WHOLE_STATES = (("state.pt",), ("shards",))
# Transformers divides large weights among files such as "model-00001-of-00002.safetensors".
_FILE_NUMBER = re.compile(r"-\d+-of-\d+(?=\.)")


@dataclass
class Checkpoint:
    """What counts in a checkpoint. Its tensors stay in their files until they are compared."""

    # It is empty for a checkpoint that has no manifest.
    manifest: dict[str, str] = field(default_factory=dict)
    tensors: dict[Name, ChunkedTensor] = field(default_factory=dict)
    values: Entries = field(default_factory=dict)

    def add(self, name: Name, value: Any) -> None:
        match name:
            case (owner, "manifest", key) if owner in (STATE_FILE, LIGHTNING_KEY):
                self.manifest[key] = str(value)
                return
            case ("__metadata__", key) if key.startswith("manifest."):
                self.manifest[key.removeprefix("manifest.")] = str(value)
                return
        # Two files of one model may both have a tensor, and neither may hide the other's.
        while name in self.tensors or name in self.values:
            name = (*name, "(again)")
        if isinstance(value, Tensor):
            self.tensors[name] = ChunkedTensor.of_whole(value)
        elif isinstance(value, ChunkedTensor):
            self.tensors[name] = value
        else:
            self.values[name] = value


def read_checkpoint(path: Path) -> Checkpoint:
    checkpoint = Checkpoint()
    with reading(path):
        parts = _parts_of_folder(path, ()) if path.is_dir() else iter([((), _read_tensors(path))])
        for prefix, entries in parts:
            for name, value in entries.items():
                checkpoint.add(name if prefix in _WHOLE_STATES else prefix + name, value)
    return checkpoint


def _parts_of_folder(folder: Path, prefix: Name) -> Iterator[tuple[Name, Entries]]:
    """Yields the entries of each file and each folder of shards, with their names' prefix."""
    if shards.holds_shards(folder):
        yield prefix, without_bookkeeping(shards.read_shards(folder), "")
    for path in sorted(folder.iterdir()):
        name = (*prefix, _FILE_NUMBER.sub("", path.name))
        if is_bookkeeping(path.name) or shards.is_part_of_shards(path):
            continue
        if path.is_dir():
            yield from _parts_of_folder(path, name)
        elif path.name in (STATE_FILE, TRAINER_STATE_FILE):
            yield name, _read_json(path)
        elif path.suffix in _AMBIGUOUS_SUFFIXES and not _is_from_torch(path):
            yield name, {(): Blob.of_path(path)}
        elif path.suffix in _SUFFIXES + _AMBIGUOUS_SUFFIXES:
            yield name, _read_tensors(path)


def _read_tensors(file: Path) -> Entries:
    with reading(file):
        entries = entries_of(content_of(read_file(Blob.of_path(file).open())))
    return without_bookkeeping(entries, file.name)


def _is_from_torch(file: Path) -> bool:
    with reading(file):
        start = Blob.of_path(file).open().read(32)
    return start.startswith(archives.MAGIC) or torch_format.LEGACY_MAGIC in start


def _read_json(file: Path) -> Entries:
    with reading(file):
        state = json.loads(file.read_bytes())
        if not isinstance(state, dict) or not isinstance(state.get("manifest", {}), dict):
            raise ValueError("it or its manifest is not a JSON object")
        if file.name == STATE_FILE:
            _require_whole(file, state)
        return without_bookkeeping(entries_of(state), file.name)


def _require_whole(file: Path, state: dict[str, Any]) -> None:
    """Without this, two checkpoints that have lost the same file would be called identical."""
    if state.get("version", _STATE_VERSION) != _STATE_VERSION:
        raise BadCheckpoint(
            f"{str(file)!r} has version {state['version']!r}, and this release reads version"
            f" {_STATE_VERSION}; upgrade distinit"
        )
    for name in state.get("files", {}):
        if not is_bookkeeping(Path(name).name) and not (file.parent / name).exists():
            raise BadCheckpoint(
                f"the checkpoint {str(file.parent)!r} is damaged: its file {name!r} is missing. To"
                " compare only a part of it, give the path of that file or folder"
            )
