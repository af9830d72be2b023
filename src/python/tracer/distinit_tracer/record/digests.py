"""Small summaries of tensors, computed on the tensor's device.

A digest tells whether two tensors have the same bits, and a sketch how far apart they are.
"""

import ctypes
import numbers
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

UNREADABLE = 0
# Primes, so that no tensor's rows line up with them and a reordering shows.
_FOLD_WORDS = 1021
_SKETCH_SIZE = 31
_MOST_UNFOLDED_BYTES = 32768
_MOST_NESTING_LEVELS = 8


def digest_of(tensor: torch.Tensor) -> int:
    """A 32-bit checksum of the tensor's type, shape and bits."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        values = _values_of(tensor)
        if values is None:
            return UNREADABLE
        digest = zlib.crc32(f"{values.dtype}{values.shape}".encode())
        if not values.is_contiguous():
            # A transposed weight is read in the order of its memory, without a copy.
            order = sorted(range(values.dim()), key=values.stride, reverse=True)
            values = values.permute(order).contiguous()
        if values.nbytes <= _MOST_UNFOLDED_BYTES:
            return _checksum(values, digest)

        # A large tensor is first folded: its bytes are cut into rows, which are added as integers.
        raw = values.view(-1).view(torch.uint8)
        raw = raw.clone() if raw.storage_offset() % 8 else raw
        # With an even number of rows, a change of every sign would cancel.
        rows = (len(raw) // (8 * _FOLD_WORDS) - 1) | 1
        folded = rows * 8 * _FOLD_WORDS
        columns = raw[:folded].view(torch.int64).view(rows, _FOLD_WORDS).sum(0)
        return _checksum(raw[folded:], _checksum(columns, digest))


def sketch_of(tensor: torch.Tensor) -> list[float]:
    """The norm, then sums of every 31st element. Sketches are about as far apart as tensors."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        values = _values_of(tensor)
        if values is None:
            return [0.0]
        flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
        flat = flat if flat.dtype == torch.float64 else flat.float()
        whole = len(flat) - len(flat) % _SKETCH_SIZE
        sums = flat[:whole].view(-1, _SKETCH_SIZE).sum(0)
        sums[: len(flat) - whole] += flat[whole:]
        return [torch.linalg.vector_norm(flat).item(), *sums[: len(flat)].tolist()]


def digest_of_batch(batch: object) -> int:
    """Text is left out, since file names may hold a temporary folder."""
    digests: list[object] = []
    for part in parts_of(batch):
        if isinstance(part, torch.Tensor):
            digests.append(digest_of(part))
        elif isinstance(part, numbers.Number):
            digests.append(part)
        elif getattr(getattr(part, "dtype", None), "kind", "O") in "biufc":
            digests.append(zlib.crc32(part.tobytes()))
    return zlib.crc32(repr(digests).encode())


def parts_of(value: Any, depth: int = 0) -> Iterator[Any]:
    """Flattens nested lists, tuples and mappings."""
    if depth < _MOST_NESTING_LEVELS and isinstance(value, (list, tuple)):
        for item in value:
            yield from parts_of(item, depth + 1)
    elif depth < _MOST_NESTING_LEVELS and isinstance(value, Mapping):
        # The order of a batch's keys changes no result.
        yield from parts_of([value[key] for key in sorted(value, key=str)], depth)
    else:
        yield value


def tensors_in(value: object) -> list[torch.Tensor]:
    return [part for part in parts_of(value) if isinstance(part, torch.Tensor)]


def _values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor's shard.
    if tensor.is_nested or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.layout != torch.strided:
        return tensor.detach().to_dense()
    if tensor.is_quantized:
        return tensor.int_repr()
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return None
    if not torch._C._has_storage(tensor) or tensor.untyped_storage().data_ptr() == 0:
        return tensor.detach() if tensor.numel() == 0 else None
    return tensor.detach().resolve_conj().resolve_neg()


def _checksum(values: torch.Tensor, start: int) -> int:
    values = values.cpu()
    return zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()), start)
