"""Compares tensors that are stored in chunks, however each of the two was divided among ranks."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from distinit_tracer.files import elements
from distinit_tracer.files.values import Tensor

Index = tuple[int, ...]


@dataclass(eq=False)
class Chunk:
    """A box of a tensor's elements, which is not empty. `load` finds them in their file."""

    start: Index
    shape: Index
    load: Callable[[], Tensor]

    @property
    def end(self) -> Index:
        return tuple(map(operator.add, self.start, self.shape))


@dataclass(eq=False)
class ChunkedTensor:
    """A tensor whose chunks hold each of its elements once. An unsharded tensor is one chunk."""

    dtype: str
    shape: Index
    chunks: list[Chunk]

    @staticmethod
    def of_whole(tensor: Tensor) -> "ChunkedTensor":
        chunk = Chunk((0,) * len(tensor.shape), tensor.shape, lambda: tensor)
        return ChunkedTensor(tensor.dtype.name, tensor.shape, [] if 0 in tensor.shape else [chunk])

    @property
    def form(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def is_complete(self) -> bool:
        """Whether the chunks lie within the tensor, and cover it without overlapping."""
        return (
            all(
                0 <= start < end <= size
                for chunk in self.chunks
                for start, end, size in zip(chunk.start, chunk.end, self.shape, strict=True)
            )
            and sum(math.prod(chunk.shape) for chunk in self.chunks) == math.prod(self.shape)
            and all(one is other for one, other in _overlapping(self.chunks, self.chunks))
        )


@dataclass
class ElementDifference:
    """How many elements differ, and the first of them in row-major order with its two values."""

    count: int
    index: Index
    one: str
    other: str


def compare_elements(one: ChunkedTensor, other: ChunkedTensor) -> ElementDifference | None:
    """The tensors must have one type and shape. Returns None if all their bits are the same."""
    # A chunk usually overlaps several of the other tensor's, one after another.
    load = functools.lru_cache(maxsize=4)(lambda chunk: chunk.load())
    differences = []
    for pair in _overlapping(one.chunks, other.chunks):
        start = tuple(map(max, pair[0].start, pair[1].start))
        shape = tuple(map(operator.sub, map(min, pair[0].end, pair[1].end), start))
        left, right = (
            _part_of(load(chunk), tuple(map(operator.sub, start, chunk.start)), shape)
            for chunk in pair
        )
        if elements.have_same_elements(left, right):
            continue
        count, position = elements.differing_elements(left, right)
        index = _index_of(position, shape)
        values = (elements.text_of_element(side, index) for side in (left, right))
        differences.append(
            ElementDifference(count, tuple(map(operator.add, start, index)), *values)
        )
    if not differences:
        return None
    first = min(differences, key=lambda difference: difference.index)
    first.count = sum(difference.count for difference in differences)
    return first


def _overlapping(ones: Sequence[Chunk], others: Sequence[Chunk]) -> Iterator[tuple[Chunk, Chunk]]:
    """Searches along the first axis, so that thousands of chunks need no test of every pair."""
    others = sorted(others, key=lambda chunk: chunk.start)
    starts = [chunk.start[:1] for chunk in others]
    furthest_ends = list(itertools.accumulate((chunk.end[:1] for chunk in others), max))
    for one in sorted(ones, key=lambda chunk: chunk.start):
        first = bisect.bisect_left(furthest_ends, one.start[:1])
        for other in others[first : bisect.bisect_right(starts, one.end[:1])]:
            if all(map(operator.lt, one.start + other.start, other.end + one.end)):
                yield one, other


def _part_of(tensor: Tensor, start: Index, shape: Index) -> Tensor:
    offset = sum(map(operator.mul, start, tensor.strides)) * tensor.dtype.width
    return Tensor.view(tensor.dtype, shape, tensor.strides, tensor.data, offset)


def _index_of(position: int, shape: Index) -> Index:
    return tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
