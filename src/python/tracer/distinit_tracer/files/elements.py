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


def differing_elements(one: Tensor, other: Tensor) -> tuple[int, int]:
    """Returns how many elements differ in their bits, and the row-major position of the first."""
    width, count, first, passed = one.dtype.width, 0, 0, 0
    axes = [axis for axis, size in enumerate(one.shape) if size > 1]
    for left, right in zip(_pieces_along(one, axes), _pieces_along(other, axes), strict=True):
        if left != right:
            marks = _marks_of_differences(left, right, width)
            if count == 0:
                first = passed + len(marks) - len(marks.lstrip(b"\0"))
            count += len(marks) - marks.count(0)
        passed += len(left) // width
    return count, first


def text_of_element(tensor: Tensor, index: Sequence[int]) -> str:
    """Such as "1.5 (0x3fc00000)". An element of an unusual type is shown only as its bits."""
    dtype = tensor.dtype
    start = sum(at * stride for at, stride in zip(index, tensor.strides, strict=True))
    data = tensor.data.part(start * dtype.width, dtype.width).read()
    bits = f"0x{data[::-1].hex()}"
    if dtype.name.startswith(("int", "uint", "bool")):
        return str(int.from_bytes(data, "little", signed=dtype.name.startswith("int")))
    if dtype.name not in _STRUCT_CODES:
        return bits
    # Nine digits tell any two float32 apart, and seventeen any two float64.
    digits = 17 if _STRUCT_CODES[dtype.name] == "d" else 9
    numbers = _numbers_in(data, dtype)
    return f"{complex(*numbers) if len(numbers) == 2 else numbers[0]:.{digits}g} ({bits})"


def _marks_of_differences(left: bytes, right: bytes, width: int) -> bytes:
    """Returns a byte for each element, which is zero if the element is the same in both."""
    # Python's large integers do this much faster than a loop over the elements would.
    marks = 0
    for byte in range(width):
        one, other = (int.from_bytes(side[byte::width], "little") for side in (left, right))
        marks |= one ^ other
    return marks.to_bytes(len(left) // width, "little")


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
    return zip(_pieces_along(one, order), _pieces_along(other, order), strict=True)


def _pieces_along(tensor: Tensor, order: list[int]) -> Iterator[bytes]:
    """`order` lists the axes to go along, the outermost first."""
    axes = [(tensor.shape[axis], tensor.strides[axis]) for axis in order]
    if _are_row_major(axes):
        return _pieces_of(tensor.data)
    return _in_equal_pieces(_rows_of(tensor.data.read(), axes, tensor.dtype.width))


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
