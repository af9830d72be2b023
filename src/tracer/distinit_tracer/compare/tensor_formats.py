"""Lists the tensors and other values of a file by name. No code from a pickle ever runs."""

import ast
import contextlib
import functools
import io
import json
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_DEEPEST = 64
_MOST_VALUES = 10_000_000
_LARGEST_HEADER = 100 << 20
_TORCH_TYPES = {
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Bool": "bool",
}
_SAFETENSORS_TYPES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_NUMPY_TYPES = {
    "<f2": "float16",
    "<f4": "float32",
    "<f8": "float64",
    "<c8": "complex64",
    "<c16": "complex128",
}
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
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


class Unreadable(Exception):
    pass


@dataclass
class Tensor:
    dtype: str
    shape: list[int]
    load: Callable[[], bytes]
    # The bytes come in the order of its memory, so another order is another form.
    layout: str = ""

    @property
    def form(self) -> str:
        return f"{self.dtype}{self.shape}{self.layout}"


@contextlib.contextmanager
def read(path: Path, suffix: str) -> Iterator[dict[str, Any]]:
    """The tensors can be loaded until the block ends."""
    reader = {".safetensors": _read_safetensors, ".npz": _read_npz}.get(suffix, _read_torch)
    try:
        with path.open("rb") as file:
            yield reader(file)
    except _DAMAGE as error:
        raise Unreadable(f"it is damaged, or of another format: {error}") from error


def _read_safetensors(file: IO[bytes]) -> dict[str, Any]:
    [length] = struct.unpack("<Q", file.read(8))
    if length > _LARGEST_HEADER:
        raise ValueError("its header would be larger than 100 MiB")
    header = json.loads(file.read(length))
    values = {
        f"metadata/{key}": text for key, text in (header.pop("__metadata__", None) or {}).items()
    }

    def load(begin: int, end: int) -> bytes:
        file.seek(8 + length + begin)
        return _exactly(file.read(end - begin), end - begin)

    for name, entry in header.items():
        dtype = _SAFETENSORS_TYPES.get(entry["dtype"], entry["dtype"])
        values[name] = Tensor(
            dtype, entry["shape"], functools.partial(load, *entry["data_offsets"])
        )
    return values


def _read_npz(file: IO[bytes]) -> dict[str, Any]:
    archive, values = zipfile.ZipFile(file), {}

    def load(name: str, start: int) -> bytes:
        return archive.read(name)[start:]

    for name in archive.namelist():
        with archive.open(name) as member:
            if member.read(6) != b"\x93NUMPY":
                raise ValueError(f"{name!r} is not an array")
            code = "<H" if member.read(2)[0] == 1 else "<I"
            [length] = struct.unpack(code, member.read(struct.calcsize(code)))
            header = ast.literal_eval(member.read(min(length, 1 << 16)).decode())
            # An array of objects is a pickle, and is compared as the bytes that it is.
            dtype = _NUMPY_TYPES.get(str(header["descr"]), str(header["descr"]))
            layout = " in Fortran order" if header["fortran_order"] else ""
            loader = functools.partial(load, name, member.tell())
            values[name.removesuffix(".npy")] = Tensor(dtype, list(header["shape"]), loader, layout)
    return values


class _Inert:
    """Stands for every class and function that a pickle names, and only keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...]
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **options: Any) -> "_Inert":
        self = super().__new__(cls)
        self.arguments, self.items = arguments, options
        return self

    def __setstate__(self, state: Any) -> None:
        self.items.update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    def __repr__(self) -> str:
        return f"{self.name}{self.arguments}"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (_Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _read_torch(file: IO[bytes]) -> dict[str, Any]:
    archive = zipfile.ZipFile(file)
    folder = archive.namelist()[0].partition("/")[0]
    # LibTorch and TorchScript keep code and constants beside the pickle.
    values: dict[str, Any] = {
        f"({name})": member.CRC
        for member in archive.infolist()
        if (name := member.filename.partition("/")[2]).startswith(("code/", "constants", "extra/"))
        and not name.endswith(".debug_pkl")
    }
    top = _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()
    waiting: list[tuple[tuple[str, ...], Any]] = [((), top)]
    seen: dict[int, Any] = {}
    for _ in range(_MOST_VALUES):
        if not waiting:
            return values
        path, value = waiting.pop()
        name = "/".join(path)
        if isinstance(value, _Inert) and "._rebuild_tensor" in value.name:
            values[name] = _torch_tensor(archive, folder, value.arguments)
        elif isinstance(value, _Inert) and "._rebuild_parameter" in value.name:
            waiting.append((path, value.arguments[0]))
        elif parts := _parts_of(value):
            if len(path) == _DEEPEST:
                raise ValueError(f"it is nested more than {_DEEPEST} deep")
            # An object may hold itself.
            if id(value) not in seen:
                seen[id(value)] = value
                waiting += [((*path, str(key)), part) for key, part in reversed(parts)]
        else:
            values[name] = (
                value.name if isinstance(value, type) and issubclass(value, _Inert) else value
            )
    raise ValueError(f"it holds more than {_MOST_VALUES} values")


def _parts_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, _Inert):
        if value.name.endswith((".set", ".frozenset")):
            return list(enumerate(sorted(value.arguments[0], key=repr)))
        return [
            *((f"({at})", part) for at, part in enumerate(value.arguments)),
            *value.items.items(),
        ]
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=repr)
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, (list, tuple)) else []


def _torch_tensor(archive: zipfile.ZipFile, folder: str, arguments: tuple[Any, ...]) -> Tensor:
    (_, kind, key, *_), offset, shape, strides = arguments[:4]
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    # Newer types have an untyped storage, and are named after the usual arguments.
    dtype = _TORCH_TYPES.get(name) or arguments[6].name.rpartition(".")[2]
    bits = re.search(r"\d+", dtype)
    width = max(int(bits[0]) // 8, 1) if bits else 1

    def load() -> bytes:
        data = archive.read(f"{folder}/data/{key}")
        if math.prod(shape) == 0:
            return b""
        # Only the elements that it covers, since a view is saved with all of its storage.
        axes = sorted(
            (stride, size)
            for size, stride in zip(shape, strides, strict=True)
            if size > 1 and stride
        )
        run, starts = 1, [offset]
        for stride, size in axes:
            if stride == run and len(starts) == 1:
                run *= size
            elif len(starts) * size * run * width <= len(data) * 64:
                starts = [start + stride * index for index in range(size) for start in starts]
            else:
                raise ValueError("a tensor is far larger than its storage")
        pieces = (data[start * width : (start + run) * width] for start in starts)
        return _exactly(b"".join(pieces), len(starts) * run * width)

    order = sorted(
        (axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[axis]
    )
    layout = "" if order == sorted(order) else f" in the order {order}"
    return Tensor(dtype, list(shape), load, layout)


def _exactly(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise ValueError("a tensor is cut short")
    return data
