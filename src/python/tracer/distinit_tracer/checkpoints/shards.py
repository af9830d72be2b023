"""Reads a folder of `torch.distributed.checkpoint`, with or without distinit's outline.

The folder's index is a pickle that gives a file, an offset and a length for each chunk of a tensor.
Those bytes are a whole file of torch.save. distinit's outline holds the rest of the saved state,
with None in the place of each tensor. `distinit.torch._sharding.storage` writes both.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distinit_tracer.checkpoints.chunks import Chunk, ChunkedTensor, Index
from distinit_tracer.checkpoints.entries import Entries, content_of, entries_of, tensor_in
from distinit_tracer.checkpoints.errors import BadCheckpoint, reading
from distinit_tracer.files.formats import read_file
from distinit_tracer.files.pickles import Pickle, name_of
from distinit_tracer.files.values import Blob, Object, Tensor

_INDEX_FILE = ".metadata"
_OUTLINE_FILE = "distinit_outline.pt"
_OUTLINE_VERSION = 1


@dataclass
class _Place:
    """Where one chunk, or one value that is no tensor, is stored."""

    file: Path
    data: Blob

    def read(self) -> Any:
        with reading(self.file):
            return content_of(read_file(self.data.open()))

    def read_tensor(self, dtype: str, shape: Index) -> Tensor:
        with reading(self.file):
            tensor = tensor_in(self.read())
            if tensor is None or (tensor.dtype.name, tensor.shape) != (dtype, shape):
                raise ValueError(f"it has no {dtype}{list(shape)} where the folder's index says")
            return tensor


def holds_shards(folder: Path) -> bool:
    """A folder that has lost its index counts too, so that it is reported as damaged."""
    has_index_or_outline = (folder / _INDEX_FILE).is_file() or (folder / _OUTLINE_FILE).is_file()
    return has_index_or_outline or any(folder.glob("*.distcp"))


def is_part_of_shards(file: Path) -> bool:
    return file.name == _OUTLINE_FILE


def read_shards(folder: Path) -> Entries:
    """With an outline, the entries have the names that they would have in a file of torch.save."""
    with reading(folder / _INDEX_FILE):
        stored = _read_index(folder)
    entries: Entries = {}
    for name, value in _read_outline(folder, stored).items():
        entries[name] = stored.pop(".".join(name), None) if value is None else value
    return entries | entries_of(stored)


def _read_outline(folder: Path, stored: dict[str, Any]) -> Entries:
    file = folder / _OUTLINE_FILE
    if not file.exists():
        return {}
    with reading(file):
        record = content_of(read_file(Blob.of_path(file).open()))
        if record["version"] != _OUTLINE_VERSION:
            raise BadCheckpoint(
                f"the sharded checkpoint {str(folder)!r} has version {record['version']!r}, and"
                f" this release reads version {_OUTLINE_VERSION}; upgrade distinit"
            )
        if missing := record["is_sharded"].keys() - stored.keys():
            raise ValueError(f"it lists {min(missing)!r}, which the folder's index does not have")
        return entries_of(record["outline"])


def _read_index(folder: Path) -> dict[str, Any]:
    """Returns the tensors and other values by their keys, such as "optimizer.state.0.exp_avg"."""
    index = _fields_of(Pickle(Blob.of_path(folder / _INDEX_FILE).open()).value)
    places: dict[str, dict[Index, _Place]] = defaultdict(dict)
    for item, storage in index["storage_data"].items():
        fields = _fields_of(item)
        places[fields["fqn"]][_sizes_of(fields.get("offset"))] = _place_of(folder, storage)
    return {
        key: _tensor_of(key, _fields_of(description), places[key])
        if description.kind.endswith(".TensorStorageMetadata")
        else places[key][()].read()
        for key, description in index["state_dict_metadata"].items()
    }


def _place_of(folder: Path, storage: Object) -> _Place:
    fields = _fields_of(storage)
    relative = Path(fields["relative_path"])
    if relative.is_absolute() or ".." in relative.parts:
        raise ValueError(f"it names the file {str(relative)!r}, which is outside the folder")
    if fields.get("transform_descriptors"):
        raise ValueError("the shards were saved with an extension, such as compression")
    file = folder / relative
    with reading(file):
        return _Place(file, Blob.of_path(file).part(fields["offset"], fields["length"]))


def _tensor_of(key: str, fields: dict[str, Any], places: dict[Index, _Place]) -> ChunkedTensor:
    # The properties are a tuple that starts with the type, or in old releases a dictionary.
    properties = fields["properties"].states[0]
    dtype = name_of(properties["dtype" if isinstance(properties, dict) else 0])
    tensor = ChunkedTensor(dtype.removeprefix("torch."), _sizes_of(fields["size"]), [])
    for chunk in map(_fields_of, fields["chunks"]):
        start, shape = _sizes_of(chunk["offsets"]), _sizes_of(chunk["sizes"])
        if 0 not in shape:
            load = functools.partial(places[start].read_tensor, tensor.dtype, shape)
            tensor.chunks.append(Chunk(start, shape, load))
    if not tensor.is_complete:
        raise ValueError(f"the shards of {key!r} do not make up the whole tensor")
    return tensor


def _fields_of(instance: Object) -> dict[str, Any]:
    """Returns the attributes of a pickled dataclass."""
    return dict(instance.states[0])


def _sizes_of(size: Object | None) -> Index:
    """Returns the numbers in a pickled torch.Size."""
    return () if size is None else tuple(map(int, size.arguments[0]))
