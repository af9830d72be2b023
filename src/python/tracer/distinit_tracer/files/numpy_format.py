"""Reads NumPy's arrays, from .npy files and from pickles."""

import ast
import io
import math
import re
from typing import Any

from distinit_tracer.files.pickles import Pickle
from distinit_tracer.files.values import Blob, DType, Object, Tensor

MAGIC = b"\x93NUMPY"
_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_MOST_HEADER_BYTES = 1 << 16


def read_array(file: Blob) -> Any:
    """An array of strings or of records, or a file that is no array, is left as its bytes."""
    # MAGIC and a version fill 8 bytes. The header's size follows: 2 bytes in version 1, else 4.
    prefix = file.part(0, min(file.size, 12)).read()
    if not prefix.startswith(MAGIC):
        return file
    header_start = 10 if prefix[len(MAGIC)] == 1 else 12
    header_size = int.from_bytes(prefix[8:header_start], "little")
    if header_size > _MOST_HEADER_BYTES:
        return file
    header = ast.literal_eval(file.part(header_start, header_size).read().decode())
    data = file.part(header_start + header_size)
    if header["descr"] == "|O":
        return Object("an array of objects", [_read_pickled(data), header])
    dtype = _dtype_of(header["descr"])
    # Several arrays may have been saved to one file.
    if dtype is None or math.prod(header["shape"]) * dtype.width != data.size:
        return file
    return Tensor.packed(dtype, header["shape"], data, header["fortran_order"])


def interpret_arrays(pickled: Pickle) -> None:
    """Replaces the bytes of each numeric array and scalar by a tensor. The rest stays as it is."""
    for item in pickled.objects:
        if not item.kind.startswith("numpy."):
            continue
        match item.kind.rpartition(".")[2], item.arguments, item.states:
            case "scalar", [dtype, data], []:
                if tensor := _tensor_of(dtype, (), data, fortran=False):
                    item.arguments = [tensor, dtype]
            case "_frombuffer", [data, dtype, tuple(shape), "C" | "F" as order], []:
                if tensor := _tensor_of(dtype, shape, data, fortran=order == "F"):
                    item.arguments = [tensor, dtype]
            case "_reconstruct", _, [(1, tuple(shape), dtype, bool(fortran), data)]:
                if tensor := _tensor_of(dtype, shape, data, fortran=fortran):
                    item.states = [tensor, dtype]


def _read_pickled(data: Blob) -> Any:
    stream = io.BytesIO(data.read())
    pickled = Pickle(stream)
    interpret_arrays(pickled)
    return data if stream.read(1) else pickled.value


def _dtype_of(description: Any) -> DType | None:
    """`description` is such as "<f4"."""
    parts = re.fullmatch(r"([<>|])([biufc])(\d+)", str(description))
    if parts is None:
        return None
    order, kind, width = parts[1], _KINDS[parts[2]], int(parts[3])
    name = kind if kind == "bool" else f"{kind}{8 * width}"
    return DType(f"big-endian {name}" if order == ">" else name, width)


def _tensor_of(dtype: Any, shape: tuple[int, ...], data: Any, *, fortran: bool) -> Tensor | None:
    match data:
        # Pickles before protocol 3 hold bytes as text.
        case Object(kind="_codecs.encode", arguments=[str(text), "latin1"]):
            data = text.encode("latin1")
    match dtype, data:
        case (
            Object(kind="numpy.dtype", arguments=[code, *_], states=[(_, order, *_)]),
            bytes() | bytearray(),
        ):
            if known := _dtype_of(f"{order}{code}"):
                return Tensor.packed(known, shape, Blob.of_bytes(bytes(data)), fortran)
    return None
