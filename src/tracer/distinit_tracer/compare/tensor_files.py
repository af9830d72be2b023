"""Compares .pt, .safetensors and .npz files value by value, whatever else their bytes hold."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distinit_tracer.compare.tensor_formats import Tensor, Unreadable, read

_CODES = {
    "float16": "e",
    "bfloat16": "f",
    "float32": "f",
    "float64": "d",
    "complex64": "f",
    "complex128": "d",
}
_PIECE = 1 << 20
_FAR_APART = 2.0


def compare(expected: str, found: str, suffix: str, tolerance: float | None) -> dict[str, Any]:
    try:
        with read(Path(expected), suffix) as ours, read(Path(found), suffix) as theirs:
            return _compare(ours, theirs, tolerance)
    except Unreadable as error:
        return {"failure": str(error)}


def _compare(
    ours: dict[str, Any], theirs: dict[str, Any], tolerance: float | None
) -> dict[str, Any]:
    differing: list[tuple[str, str, bool]] = []
    distances, sizes, largest = [], [], 0.0
    for name in ours | theirs:
        one: Any = ours.get(name)
        other: Any = theirs.get(name)
        if isinstance(one, Tensor) and isinstance(other, Tensor) and one.form == other.form:
            left, right = one.load(), other.load()
            if left == right:
                continue
            if one.dtype not in _CODES:
                differing.append((name, f"its {one.form} values differ", False))
                continue
            distance, size = _distance(left, right, one.dtype)
            distances.append(distance)
            sizes.append(size)
            gap = _relative(distance, size)
            differing.append(
                (name, f"its {one.form} values differ by {gap:.1e} of their size", True)
            )
        elif name not in ours or name not in theirs:
            differing.append((name, "only one of the files has it", False))
        elif _text_of(one) != _text_of(other):
            is_real = isinstance(one, float) and isinstance(other, float)
            if is_real:
                largest = max(largest, _relative(abs(one - other), max(abs(one), abs(other))))
            differing.append(
                (name, f"it is {_text_of(other):.80}, not {_text_of(one):.80}", is_real)
            )

    tensors = sum(isinstance(value, Tensor) for value in theirs.values())
    if not differing:
        return {"tensors": tensors}
    # Over all tensors that differ, as for a step: a bias near zero may hold nothing but rounding.
    gap = max(largest, _relative(math.hypot(*distances), math.hypot(*sizes)))
    name, text, rounds = next((item for item in differing if not item[2]), differing[0])
    return {
        "tensors": tensors,
        "differing": len(differing),
        "name": name,
        "text": text,
        "gap": gap,
        "is_tolerated": tolerance is not None and rounds and gap <= tolerance,
    }


def _text_of(value: object) -> str:
    return value.form if isinstance(value, Tensor) else repr(value)


def _relative(distance: float, size: float) -> float:
    gap = distance / size if size else 0.0
    return min(gap, _FAR_APART) if math.isfinite(gap) and math.isfinite(distance) else _FAR_APART


def _distance(left: bytes, right: bytes, dtype: str) -> tuple[float, float]:
    """The norm of their difference, and the larger of their own."""
    distance = size = other_size = 0.0
    for one, other in zip(_pieces(left, dtype), _pieces(right, dtype), strict=True):
        distance = math.hypot(distance, math.dist(one, other))
        size, other_size = math.hypot(size, *one), math.hypot(other_size, *other)
    return distance, max(size, other_size)


def _pieces(data: bytes, dtype: str) -> Iterator[tuple[float, ...]]:
    code = _CODES[dtype]
    for start in range(0, len(data), _PIECE):
        piece: bytes | bytearray = data[start : start + _PIECE]
        if dtype == "bfloat16":
            # It is the upper half of a float32.
            wide = bytearray(2 * len(piece))
            wide[2::4], wide[3::4] = piece[0::2], piece[1::2]
            piece = wide
        yield struct.unpack(f"<{len(piece) // struct.calcsize(code)}{code}", piece)
