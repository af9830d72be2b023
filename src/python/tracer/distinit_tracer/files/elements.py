"""Compares the elements of two tensors of one type and shape, a piece at a time."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from distinit_tracer.files.values import Blob, DType, Tensor

_PIECE_BYTES = 1 << 20
# The largest gap, which two sets of opposite numbers have.
_FAR_APART = 2.0
# Beyond this, an element that has not changed is taken for a marker, such as a mask's -1e4.
_HUGE = 1e3
# A complex number counts as two real ones, and a bfloat16 is widened first.
_STRUCT_CODES = {
    "float16": "e",
    "bfloat16": "f",
    "float32": "f",
    "float64": "d",
    "complex64": "f",
    "complex128": "d",
}

# The size and the stride of each axis, the outermost first.
_Axes = list[tuple[int, int]]


@dataclass
class Distance:
    """The norm of the difference between two sets of numbers, and the norms of both sets."""

    difference: float = 0.0
    one: float = 0.0
    other: float = 0.0

    @staticmethod
    def between(one: Sequence[float], other: Sequence[float]) -> "Distance":
        """An infinity, a NaN or a huge number that both have in the same place is left out."""
        if not math.hypot(*one) <= _HUGE:
            pairs = [pair for pair in zip(one, other, strict=True) if not _are_same_special(*pair)]
            one, other = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return Distance(math.dist(one, other), math.hypot(*one), math.hypot(*other))

    def __add__(self, more: "Distance") -> "Distance":
        return Distance(
            math.hypot(self.difference, more.difference),
            math.hypot(self.one, more.one),
            math.hypot(self.other, more.other),
        )

    @property
    def size(self) -> float:
        return max(self.one, self.other)

    def gap(self, least_size: float = 0.0) -> float:
        """The difference, relative to the larger of the two sets, or to `least_size`."""
        size = max(self.size, least_size)
        if not math.isfinite(self.difference) or not math.isfinite(size):
            return _FAR_APART
        return min(self.difference / size, _FAR_APART) if size else 0.0


def have_same_bytes(one: Blob, other: Blob) -> bool:
    pairs = zip(_pieces_of(one), _pieces_of(other), strict=True)
    return one.size == other.size and all(left == right for left, right in pairs)


def have_same_elements(one: Tensor, other: Tensor) -> bool:
    return all(left == right for left, right in _matching_pieces(one, other))


def distance_between(one: Tensor, other: Tensor) -> Distance | None:
    """None unless the elements are floating-point numbers."""
    if one.dtype.name not in _STRUCT_CODES:
        return None
    total = Distance()
    for left, right in _matching_pieces(one, other):
        total += Distance.between(_numbers_in(left, one.dtype), _numbers_in(right, one.dtype))
    return total


def _are_same_special(one: float, other: float) -> bool:
    return (abs(one) > _HUGE and one == other) or (math.isnan(one) and math.isnan(other))


def _numbers_in(piece: bytes, dtype: DType) -> tuple[float, ...]:
    if dtype.name == "bfloat16":
        # It is the upper half of a float32.
        wide = bytearray(2 * len(piece))
        wide[2::4], wide[3::4] = piece[0::2], piece[1::2]
        piece = bytes(wide)
    code = _STRUCT_CODES[dtype.name]
    return struct.unpack(f"<{len(piece) // struct.calcsize(code)}{code}", piece)


def _matching_pieces(one: Tensor, other: Tensor) -> Iterator[tuple[bytes, bytes]]:
    """The elements of both in one order, which is that of the first tensor's memory."""
    if 0 in one.shape:
        return iter(())
    # An axis along which both tensors only repeat themselves holds nothing new.
    order = [
        axis
        for axis, size in enumerate(one.shape)
        if size > 1 and (one.strides[axis] or other.strides[axis])
    ]
    order.sort(key=lambda axis: -one.strides[axis])

    def pieces(tensor: Tensor) -> Iterator[bytes]:
        axes = [(tensor.shape[axis], tensor.strides[axis]) for axis in order]
        if _are_row_major(axes):
            return _pieces_of(tensor.data)
        return _in_equal_pieces(_rows_of(tensor.data.read(), axes, tensor.dtype.width))

    return zip(pieces(one), pieces(other), strict=True)


def _are_row_major(axes: _Axes) -> bool:
    sizes = [size for size, _ in axes]
    return all(stride == math.prod(sizes[at + 1 :]) for at, (_, stride) in enumerate(axes))


def _pieces_of(data: Blob) -> Iterator[bytes]:
    for start in range(0, data.size, _PIECE_BYTES):
        yield data.part(start, min(_PIECE_BYTES, data.size - start)).read()


def _rows_of(data: bytes, axes: _Axes, width: int) -> Iterator[bytes]:
    *outer, (length, stride) = axes
    step = stride * width
    for offsets in itertools.product(*([at * gap for at in range(size)] for size, gap in outer)):
        start = sum(offsets) * width
        if stride == 0:
            yield data[start : start + width] * length
            continue
        # Each slice takes one byte of every element in the row.
        row = bytearray(length * width)
        for byte in range(width):
            row[byte::width] = data[start + byte : start + length * step : step]
        yield bytes(row)


def _in_equal_pieces(rows: Iterator[bytes]) -> Iterator[bytes]:
    waiting = bytearray()
    for row in rows:
        waiting += row
        while len(waiting) >= _PIECE_BYTES:
            yield bytes(waiting[:_PIECE_BYTES])
            del waiting[:_PIECE_BYTES]
    if waiting:
        yield bytes(waiting)
