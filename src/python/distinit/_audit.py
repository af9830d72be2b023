"""Fingerprints, and the check that ranks agree."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from distinit import _arrays, _core
from distinit._arrays import Array
from distinit._core import Context
from distinit._errors import bad_input

Tensors: TypeAlias = Array | Sequence[Array] | Mapping[str, Array]
"""One array, or a list or dictionary of them, in which None is left out."""


class Audit:
    """Checks that ranks agree and, with the option `trace`, writes what `distinit check` compares.

    Every rank makes at least one. Tensors on a GPU are hashed in host memory.
    """

    def __init__(self, dist: Context) -> None:
        self._audit = _core.Audit(dist)

    def replicated(self, step: int, name: str, tensors: Tensors) -> None:
        """Collective. Unless all ranks hold the same names, types, shapes and bits, all raise."""
        self._audit.replicated(step, name, _by_name(tensors))

    def record(self, step: int, name: str, leaf: int, tensors: Tensors) -> None:
        """Notes values that `leaf` produced on this rank. Does not communicate."""
        self._audit.record(step, name, leaf, _by_name(tensors))


def fingerprint(tensors: Tensors) -> str:
    """The XXH3 hash of the tensors' bytes laid end to end, as 32 hexadecimal digits."""
    return _core.fingerprint(_by_name(tensors))


def _by_name(tensors: Tensors) -> dict[str, Array]:
    if isinstance(tensors, (list, tuple)):
        tensors = dict(enumerate(tensors))
    if not isinstance(tensors, Mapping):
        return {"": _arrays.readable_on_host(tensors)}
    if len(set(map(str, tensors))) < len(tensors):
        raise bad_input("two tensors' names are the same as text; use distinct strings")
    return {
        str(name): _arrays.readable_on_host(tensor)
        for name, tensor in tensors.items()
        if tensor is not None
    }
