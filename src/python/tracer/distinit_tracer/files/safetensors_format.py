"""Reads .safetensors files: 8 bytes that give the header's size, a JSON header, the tensors."""

import json
import math
from typing import Any

from distinit_tracer.files.values import BYTE, Blob, DType, Object, Tensor

FILE_KIND = "a safetensors file"
_MOST_HEADER_BYTES = 100 << 20
_FLOATING_TYPES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


def read_safetensors(file: Blob) -> Object:
    header_size = int.from_bytes(file.part(0, 8).read(), "little")
    if header_size > _MOST_HEADER_BYTES:
        raise ValueError("it starts like no file of PyTorch, NumPy or safetensors")
    header, data = json.loads(file.part(8, header_size).read()), file.part(8 + header_size)
    # The library writes the metadata in an order that varies.
    metadata = Object("metadata", named=header.pop("__metadata__", None) or {})
    values: dict[str, Any] = {"__metadata__": metadata}
    reached = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = entry.pop("data_offsets")
        if start != reached:
            raise ValueError(f"{name!r} does not follow the tensor before it")
        tensor = _tensor_of(entry.pop("dtype"), entry.pop("shape"), data.part(start, end - start))
        values[name] = Object("a tensor with further fields", [tensor], entry) if entry else tensor
        reached = end
    if reached != data.size:
        raise ValueError("other bytes follow its last tensor")
    return Object(FILE_KIND, named=values)


def _tensor_of(dtype: str, shape: list[int], data: Blob) -> Tensor | Object:
    width, remainder = divmod(data.size, math.prod(shape) or 1)
    if remainder:
        # Its elements are smaller than a byte.
        return Object(f"{dtype}{shape}", [Tensor.packed(BYTE, [data.size], data)])
    return Tensor.packed(DType(_FLOATING_TYPES.get(dtype, dtype), width or 1), shape, data)
