"""Fingerprints, and the check that ranks agree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from distinit import _arrays, _core, _shards
from distinit._arrays import Array
from distinit._core import Group
from distinit._errors import bad_input, printable
from distinit._sharing import errors_shared, require_group

Tensors: TypeAlias = Array | Sequence[Array] | Mapping[str, Array]
"""One array, or lists and dictionaries of arrays, numbers and text, in which None is left out."""

_MOST_NESTING_LEVELS = 32
# Sharded tensors are gathered in parts of about this size, or one by one if they are larger.
_PART_BYTES = 32 << 20


class Audit:
    """Checks that a group's ranks agree. With the option `trace`, it writes what `check` compares.

    A rank that audits nothing needs none. Without a trace, `replicated` compares PyTorch's
    tensors on their GPUs. A tensor that FSDP2 has sharded counts as the whole tensor, and only a
    few are gathered at a time.
    """

    def __init__(self, dist: Group) -> None:
        require_group(dist)
        self._group = dist
        self._audit = _core.Audit(dist)

    def replicated(self, step: int, name: str, tensors: Tensors) -> None:
        """Collective. Unless all ranks hold the same names, types, shapes and bits, all raise."""
        with errors_shared(self._group):
            for part in _parts_of(_by_name(tensors)):
                if not self._is_done_on_gpus(step, name, part):
                    self._audit.replicated(step, name, _arrays.all_readable_on_host(part))

    def record(self, step: int, name: str, leaf: int, tensors: Tensors) -> None:
        """Records values that `leaf` produced on this rank. Does not communicate."""
        self._audit.record(step, name, leaf, _arrays.all_readable_on_host(_by_name(tensors)))

    def _is_done_on_gpus(self, step: int, name: str, arrays: Mapping[str, Array]) -> bool:
        """Collective if it has tensors on a GPU. False means that the host must audit them."""
        on_gpu = {key: array for key, array in arrays.items() if _arrays.is_cuda_tensor(array)}
        if not on_gpu or "trace" in _core.context_of(self._group).options:
            return False
        dense = {
            key: _arrays.readable(array, f"the tensor {key!r}") for key, array in on_gpu.items()
        }
        rest = _arrays.all_readable_on_host(
            {key: arrays[key] for key in arrays if key not in on_gpu}
        )
        stream = _arrays.stream_of(next(iter(dense.values())))
        return _core.audit_on_gpus(self._group, step, name, dense, rest, stream)


def fingerprint(tensors: Tensors) -> str:
    """The XXH3 hash of the tensors' bytes laid end to end, as 32 hexadecimal digits.

    A tensor that FSDP2 has sharded counts as the whole tensor, and makes the call collective.
    """
    return _core.fingerprint(map(_arrays.all_readable_on_host, _parts_of(_by_name(tensors))))


def _parts_of(arrays: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """Yields all arrays in order, in one part unless some are sharded."""
    part: dict[str, Array] = {}
    gathered_bytes = 0
    for name, array in arrays.items():
        if gathered_bytes >= _PART_BYTES:
            yield part
            part, gathered_bytes = {}, 0
        part[name] = _shards.whole(array)
        if part[name] is not array:
            gathered_bytes += part[name].nbytes
    yield part


def _by_name(tensors: Tensors) -> dict[str, Array]:
    if not isinstance(tensors, (list, tuple, Mapping)):
        return {"": tensors}
    arrays = {}
    for name, value in _flattened(tensors, ()):
        if name in arrays:
            raise bad_input(f"two tensors' names are {name!r} as text; use distinct strings")
        arrays[name] = printable(value).encode() if isinstance(value, str) else value
    return arrays


def _flattened(value: Tensors, path: tuple[str, ...]) -> Iterator[tuple[str, Array]]:
    """Yields the arrays in nested containers, with names such as "state/0/exp_avg"."""
    if not isinstance(value, (list, tuple, Mapping)):
        if value is not None:
            yield "/".join(path), value
        return
    if len(path) == _MOST_NESTING_LEVELS:
        raise bad_input(
            f"{path[0]!r} is nested more than {_MOST_NESTING_LEVELS} deep, or holds itself"
        )
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _flattened(item, (*path, str(key)))
