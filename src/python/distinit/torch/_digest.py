"""Hashes a batch of any nesting, so that ranks and runs can compare what they have loaded."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distinit._audit import fingerprint
from distinit._errors import printable

_MOST_NESTING_LEVELS = 8


def digest_of(value: object) -> str:
    """A fingerprint of the tensors, arrays, numbers and text in `value`. It ignores the rest."""
    arrays, words = [], []
    for _, part in parts_of(value):
        if isinstance(part, (str, numbers.Number)):
            words.append(str(part))
        elif isinstance(part, torch.Tensor):
            if part.layout == torch.strided and not (part.is_nested or part.is_quantized):
                flat = part.detach().resolve_conj().reshape(-1).contiguous()
                arrays.append(flat.as_subclass(torch.Tensor).view(torch.uint8))
        elif isinstance(part, bytes):
            arrays.append(part)
        elif hasattr(part, "tobytes") and not getattr(getattr(part, "dtype", 0), "hasobject", 0):
            arrays.append(part.tobytes())  # NumPy's arrays and PIL's images.
    return fingerprint([printable(" ".join(words)).encode(), *arrays])


def parts_of(value: Any, path: tuple[object, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the items of nested dictionaries, lists and tuples, with names like "0/input_ids"."""
    if isinstance(value, list) and all(type(item) is int for item in value):
        # A list of indices or tokens may have thousands, so it counts as one item.
        yield "/".join(map(str, path)), repr(value)
    elif isinstance(value, (Mapping, list, tuple)) and len(path) < _MOST_NESTING_LEVELS:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from parts_of(item, (*path, key))
    else:
        yield "/".join(map(str, path)), value
