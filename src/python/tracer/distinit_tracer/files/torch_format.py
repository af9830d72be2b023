"""Reads the files of torch.save, which hold a pickle and the storages that it refers to."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

from distinit_tracer.files.numpy_format import interpret_arrays
from distinit_tracer.files.pickles import PERSISTENT_ID, Pickle, name_of
from distinit_tracer.files.values import BYTE, Blob, DType, Object, Tensor

# The kinds of the objects that the two readers return. Their first argument is what was saved.
ARCHIVE_KIND, LEGACY_KIND = "a PyTorch archive", "a legacy PyTorch file"
# The format before PyTorch 1.6 starts with this number, pickled.
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_TYPES = {
    "torch.HalfStorage": DType("float16", 2),
    "torch.BFloat16Storage": DType("bfloat16", 2),
    "torch.FloatStorage": DType("float32", 4),
    "torch.DoubleStorage": DType("float64", 8),
    "torch.ComplexFloatStorage": DType("complex64", 8),
    "torch.ComplexDoubleStorage": DType("complex128", 16),
    "torch.CharStorage": DType("int8", 1),
    "torch.ShortStorage": DType("int16", 2),
    "torch.IntStorage": DType("int32", 4),
    "torch.LongStorage": DType("int64", 8),
    "torch.BoolStorage": DType("bool", 1),
    "torch.ByteStorage": BYTE,
    "torch.QInt32Storage": DType("qint32", 4),
}
# Each takes a storage, an offset, a shape and strides, and then further arguments.
TENSOR_FUNCTIONS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
SUBCLASS_FUNCTION = "torch._tensor._rebuild_from_type_v2"
# A hash of the other members, which changes with their order.
_ARCHIVE_ID = ".data/serialization_id"


def is_torch_archive(members: dict[str, Blob]) -> bool:
    return any(name.partition("/")[2] == "data.pkl" for name in members)


def read_archive(members: dict[str, Blob]) -> Object:
    # The folder is named after the file, which may have had a temporary name.
    folders = {name.partition("/")[0] for name in members}
    if len(folders) > 1:
        raise ValueError("its members are not in one folder")
    members = {name.partition("/")[2]: data for name, data in members.items()}
    members.pop(_ARCHIVE_ID, None)
    if "byteorder" in members and members["byteorder"].read() != b"little":
        raise ValueError("it was saved on a big-endian machine")

    stream = io.BytesIO(members.pop("data.pkl").read())
    pickled = Pickle(stream)
    if stream.read(1):
        raise ValueError("other bytes follow its pickle")
    storages = {key: members.pop(f"data/{key}") for key in _storage_types_in(pickled)}
    _interpret(pickled, storages)
    # TorchScript's code and constants are among the remaining members.
    others = {f"({name})": data for name, data in members.items()}
    return Object(ARCHIVE_KIND, [pickled.value], others)


class _LegacyPickle(Pickle):
    """The legacy format stores the class of each module together with its source code."""

    def __init__(self, file: IO[bytes]) -> None:
        self.sources: dict[str, Any] = {}
        super().__init__(file)

    def persistent_load(self, identifier: Any) -> Any:
        match identifier:
            case ("module", module_class, *source):
                self.sources[name_of(module_class)] = source
                return module_class
        return super().persistent_load(identifier)


def read_legacy(file: IO[bytes]) -> Object:
    _magic, version, machine, pickled, keys = (_LegacyPickle(file) for _ in range(5))
    types, rest, storages = _storage_types_in(pickled), Blob.of_file(file).part(file.tell()), {}
    start = 0
    for key in keys.value:
        # Each storage starts with its number of elements, in 8 bytes.
        size = int.from_bytes(rest.part(start, 8).read(), "little") * types.pop(key).width
        storages[key] = rest.part(start + 8, size)
        start += 8 + size
    _interpret(pickled, storages)
    others = {
        "(header)": [version.value, machine.value],
        "(sources)": pickled.sources,
        "(end)": rest.part(start),
    }
    return Object(LEGACY_KIND, [pickled.value], others)


def _storage_references(pickled: Pickle) -> Iterator[tuple[Object, str, str]]:
    """Yields each reference to a storage, with the storage's type and key, but not its device."""
    for item in pickled.objects:
        match item.kind == PERSISTENT_ID and item.arguments[0]:
            case ("storage", kind, str(key), _, _) | ("storage", kind, str(key), _, _, None):
                yield item, name_of(kind), key


def _storage_types_in(pickled: Pickle) -> dict[str, DType]:
    return {key: _STORAGE_TYPES.get(kind, BYTE) for _, kind, key in _storage_references(pickled)}


def _interpret(pickled: Pickle, storages: dict[str, Blob]) -> None:
    """Puts the storages into the graph, so that each of their bytes is compared.

    A storage is compared whole, as that of a quantized tensor is. Only a plain tensor is compared
    by its elements instead, together with the parts of its storage that no tensor covers.
    """
    interpret_arrays(pickled)
    flat: dict[str, Tensor] = {}
    key_of: dict[Object, str] = {}
    for reference, kind, key in list(_storage_references(pickled)):
        if key not in flat:
            flat[key] = _flat_tensor(_STORAGE_TYPES.get(kind, BYTE), storages[key])
        reference.kind, reference.arguments = kind, [flat[key]]
        key_of[reference] = key

    users: dict[str, list[Object]] = defaultdict(list)
    covered: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for call in _tensor_calls(pickled):
        match call.arguments:
            case [Object() as storage, int(offset), tuple(shape), tuple(strides), *further]:
                if storage not in key_of or (dtype := _element_type(storage, further)) is None:
                    continue
                key, start = key_of[storage], offset * dtype.width
                view = Tensor.view(dtype, shape, strides, storages[key], start)
                call.arguments = [view, *further]
                users[key].append(call)
                if view.is_dense and view.data.size > 0:
                    covered[key].append((start, start + view.data.size))
    for key, calls in users.items():
        if rest := _uncovered_parts(flat[key], covered[key]):
            for call in calls:
                call.named["(the storage around this view)"] = rest


def _tensor_calls(pickled: Pickle) -> Iterator[Object]:
    for item in pickled.objects:
        if item.kind in TENSOR_FUNCTIONS:
            yield item
        elif item.kind == SUBCLASS_FUNCTION and name_of(item.arguments[0]) in TENSOR_FUNCTIONS:
            function, subclass, arguments, *further = item.arguments
            call = Object(name_of(function), list(arguments))
            item.arguments = [call, subclass, *further]
            yield call


def _element_type(storage: Object, further: list[Any]) -> DType | None:
    if storage.kind in _STORAGE_TYPES:
        return _STORAGE_TYPES[storage.kind]
    # A newer type, such as uint16, has an untyped storage and is named in a further argument.
    name = name_of(further[2]).removeprefix("torch.") if len(further) > 2 else ""
    bits = re.search(r"\d+", name)
    return DType(name, max(int(bits[0]) // 8, 1)) if bits else None


def _flat_tensor(dtype: DType, data: Blob) -> Tensor:
    dtype = BYTE if data.size % dtype.width else dtype
    return Tensor.packed(dtype, [data.size // dtype.width], data)


def _uncovered_parts(storage: Tensor, covered: list[tuple[int, int]]) -> list[Tensor]:
    parts, reached = [], 0
    for start, end in [*sorted(covered), (storage.data.size, storage.data.size)]:
        if start > reached:
            parts.append(_flat_tensor(storage.dtype, storage.data.part(reached, start - reached)))
        reached = max(reached, end)
    return parts
