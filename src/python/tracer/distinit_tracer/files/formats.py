"""Recognizes the format of a file by its first bytes, and calls the reader for it."""

import pickle
import struct
import zipfile
import zlib
from typing import IO, Any

from distinit_tracer.files import archives, numpy_format, torch_format
from distinit_tracer.files.safetensors_format import read_safetensors
from distinit_tracer.files.values import Blob, Object

ZIP_KIND = "a zip archive"
# What the readers may raise for a file that is damaged, or of another format.
DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    pickle.PickleError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


def read_file(file: IO[bytes]) -> Any:
    """Returns the graph of values. Its tensors are read later, so `file` must stay open."""
    start = file.read(32)
    file.seek(0)
    if start.startswith(archives.MAGIC):
        members = archives.members_of(file)
        if torch_format.is_torch_archive(members):
            return torch_format.read_archive(members)
        if all(name.endswith(".npy") for name in members):
            members = {
                name.removesuffix(".npy"): numpy_format.read_array(data)
                for name, data in members.items()
            }
        return Object(ZIP_KIND, named=members)
    if start.startswith(numpy_format.MAGIC):
        return numpy_format.read_array(Blob.of_file(file))
    if torch_format.LEGACY_MAGIC in start:
        return torch_format.read_legacy(file)
    return read_safetensors(Blob.of_file(file))
