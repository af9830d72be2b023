"""Fingerprints, and the check that ranks agree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from distinit import _arrays, _core
from distinit._arrays import Array
from distinit._core import Group
from distinit._errors import bad_input, printable
from distinit._sharing import errors_shared, require_group

Tensors: TypeAlias = Array | Sequence[Array] | Mapping[str, Array]
"""One array, or lists and dictionaries of arrays, numbers and text, in which None is left out."""

_MOST_NESTING_LEVELS = 32


class Audit:
    """Checks that a group's ranks agree. With the option `trace`, it writes what `check` compares.

    A rank that audits nothing needs none. Tensors on a GPU are hashed in host memory.
    """

    def __init__(self, dist: Group) -> None:
        require_group(dist)
        self._group = dist
        self._audit = _core.Audit(dist)

    def replicated(self, step: int, name: str, tensors: Tensors) -> None:
        """Collective. Unless all ranks hold the same names, types, shapes and bits, all raise."""
        with errors_shared(self._group):
            self._audit.replicated(step, name, _by_name(tensors))

    def record(self, step: int, name: str, leaf: int, tensors: Tensors) -> None:
        """Records values that `leaf` produced on this rank. Does not communicate."""
        self._audit.record(step, name, leaf, _by_name(tensors))


def fingerprint(tensors: Tensors) -> str:
    """The XXH3 hash of the tensors' bytes laid end to end, as 32 hexadecimal digits."""
    return _core.fingerprint(_by_name(tensors))


def _by_name(tensors: Tensors) -> dict[str, Array]:
    if not isinstance(tensors, (list, tuple, Mapping)):
        return {"": _arrays.readable_on_host(tensors)}
    arrays = {}
    for name, value in _flattened(tensors, ()):
        if name in arrays:
            raise bad_input(f"two tensors' names are {name!r} as text; use distinct strings")
        arrays[name] = printable(value).encode() if isinstance(value, str) else value
    return _arrays.all_readable_on_host(arrays)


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
