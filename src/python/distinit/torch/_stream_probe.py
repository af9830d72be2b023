"""Copies an `IterableDataset`, so that a lone rank can load its first micro-batch twice.

`StepLoader` compares the two loads, to find loading that does not repeat. Reading the original
twice could use up its samples. Several ranks need no copy, since they compare with each other.
"""

import io
import pickle
from types import FunctionType, ModuleType
from typing import Any

_MOST_BYTES_COPIED = 16 << 20


class _TooLargeError(Exception):
    pass


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES_COPIED:
            raise _TooLargeError
        return super().write(data)


def independent_copy(value: Any) -> Any | None:
    """A deep copy, or None if `value` is large or cannot be pickled, as with an open file."""
    # Code is shared with the original, so that lambdas and local classes work too.
    shared: list[object] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, (type, FunctionType, ModuleType)):
                shared.append(part)
                return len(shared) - 1
            # An array may be mapped from a file, and must not be read to find its size.
            size = part.nbytes if hasattr(type(part), "nbytes") else 0
            if isinstance(size, int) and size > _MOST_BYTES_COPIED:
                raise _TooLargeError
            return None

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return shared[index]

    file = _LimitedFile()
    try:
        Writer(file, pickle.HIGHEST_PROTOCOL).dump(value)
        file.seek(0)
        return Reader(file).load()
    except Exception:
        return None
