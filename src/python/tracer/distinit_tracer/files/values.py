"""What a reader finds in a file, besides Python's own numbers, strings and containers."""

import io
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any


@dataclass(eq=False)
class Blob:
    """Bytes that are read only when they are needed, so that a file may be larger than memory."""

    size: int
    # Takes an offset and a count.
    read_at: Callable[[int, int], bytes]

    @staticmethod
    def of_file(file: IO[bytes]) -> "Blob":
        def read_at(offset: int, count: int) -> bytes:
            file.seek(offset)
            return file.read(count)

        position = file.tell()
        size = file.seek(0, os.SEEK_END)
        file.seek(position)
        return Blob(size, read_at)

    @staticmethod
    def of_path(path: Path) -> "Blob":
        """Each read opens the file, so a checkpoint may have more files than a process can open."""

        def read_at(offset: int, count: int) -> bytes:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(count)

        return Blob(path.stat().st_size, read_at)

    @staticmethod
    def of_bytes(data: bytes) -> "Blob":
        return Blob(len(data), lambda offset, count: data[offset : offset + count])

    def part(self, start: int, size: int | None = None) -> "Blob":
        """Without `size`, the part runs to the end."""
        size = self.size - start if size is None else size
        if not 0 <= start <= start + size <= self.size:
            raise ValueError("it is cut short")
        return Blob(size, lambda offset, count: self.read_at(start + offset, count))

    def read(self) -> bytes:
        data = self.read_at(0, self.size)
        if len(data) != self.size:
            raise ValueError("it is cut short")
        return data

    def open(self) -> IO[bytes]:
        """Returns the bytes as a file, which does not have to be closed."""
        return io.BufferedReader(_BlobStream(self))


class _BlobStream(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._blob.size}
        if origins[whence] + offset < 0:
            raise OSError("it is cut short")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        count = max(0, min(len(buffer), self._blob.size - self._position))
        if count > 0:
            buffer[:count] = self._blob.part(self._position, count).read()
        self._position += count
        return count


@dataclass(frozen=True)
class DType:
    name: str
    # The bytes in one element.
    width: int


BYTE = DType("uint8", 1)


@dataclass(eq=False)
class Tensor:
    dtype: DType
    shape: tuple[int, ...]
    # The strides count elements, not bytes.
    strides: tuple[int, ...]
    # The bytes from the tensor's first element to its last one.
    data: Blob

    @staticmethod
    def packed(dtype: DType, shape: Sequence[int], data: Blob, fortran: bool = False) -> "Tensor":
        """A tensor whose elements fill `data`, in row-major order unless `fortran` is set."""
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.width != data.size:
            raise ValueError(f"{data.size} bytes are no {dtype.name}{list(shape)}")
        axes = range(len(shape))
        strides = (math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in axes)
        return Tensor(dtype, tuple(shape), tuple(strides), data)

    @staticmethod
    def view(
        dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], storage: Blob, start: int
    ) -> "Tensor":
        """A tensor whose first element is at the byte `start` of `storage`."""
        if min(shape + strides, default=0) < 0:
            raise ValueError("a tensor has a negative size or stride")
        if 0 in shape:
            return Tensor(dtype, shape, strides, Blob.of_bytes(b""))
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return Tensor(dtype, shape, strides, storage.part(start, (last + 1) * dtype.width))

    @property
    def form(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    @property
    def is_dense(self) -> bool:
        """Whether every byte of `data` belongs to one of its elements."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride > 0:
                if stride != expected:
                    return False
                expected *= size
        return True


@dataclass(eq=False)
class Object:
    """The instructions that would make an object. They are compared, and never carried out."""

    # The name of the class or function.
    kind: str
    arguments: list[Any] = field(default_factory=list)
    # Keyword arguments, and what a reader adds. Their order does not count.
    named: dict[str, Any] = field(default_factory=dict)
    # What the object would be given once it exists: as its state, as a list and as a mapping.
    states: list[Any] = field(default_factory=list)
    elements: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)
