"""Walks two graphs of values side by side, and yields every place where they differ."""

import math
import re
import reprlib
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from distinit_tracer.files import elements
from distinit_tracer.files.elements import Distance
from distinit_tracer.files.pickles import name_of
from distinit_tracer.files.values import Blob, Object, Tensor

_ABSENT = object()
_CONTAINERS = (dict, list, tuple, set, frozenset, Object)
_ARRAY_FUNCTIONS = re.compile(r"torch\..*\._rebuild_\w+|numpy\..*\._(reconstruct|frombuffer)")
_PICKLED_SETS = ("builtins.set", "builtins.frozenset")
# How many levels of nesting in two keys decide whether they belong together.
_KEY_DEPTH = 4

# The path to the parent and the last name. Sharing the parents keeps a deep graph cheap.
_Path = tuple["_Path", str] | None


class _Pair(NamedTuple):
    # The name is added to the path, unless it is empty.
    name: str
    one: Any
    other: Any
    # Whether the values are what a pickle would pass to `__setstate__`.
    is_state: bool = False


@dataclass
class Difference:
    name: str
    text: str
    # Set if both values are floating-point numbers, so that the difference may be rounding.
    distance: Distance | None = None
    elements: int = 1


class Walk:
    """Compares the graphs of two files, and counts their tensors.

    Each pair of objects is visited once, so shared objects and cycles do not matter.
    """

    def __init__(self) -> None:
        self.tensors = 0
        self._visited: set[tuple[int, int, bool]] = set()

    def differences(self, expected: Any, found: Any) -> Iterator[Difference]:
        waiting: list[tuple[_Path, Any, Any, bool]] = [(None, expected, found, False)]
        while waiting:
            path, one, other, in_state = waiting.pop()
            # A container that is met again in an object's state is compared again, for its order.
            visit = id(one), id(other), in_state and isinstance(one, _CONTAINERS)
            if one is _ABSENT or other is _ABSENT:
                yield Difference(_text_of_path(path), "only one of the files has it")
            elif _kind_of(one) != _kind_of(other):
                yield Difference(_text_of_path(path), _contrast(one, other))
            elif not isinstance(one, (*_CONTAINERS, Tensor, Blob)):
                yield from _compare_scalars(path, one, other)
            elif visit not in self._visited:
                self._visited.add(visit)
                if isinstance(one, _CONTAINERS):
                    for pair in reversed(list(_pairs_in(one, other, in_state=in_state))):
                        below = (path, pair.name) if pair.name else path
                        waiting.append((below, pair.one, pair.other, in_state or pair.is_state))
                else:
                    self.tensors += isinstance(one, Tensor)
                    yield from _compare_data(path, one, other)


def _kind_of(value: Any) -> tuple[str, Any]:
    """Values of different kinds are not compared any further."""
    if isinstance(value, Object):
        return "object", value.kind
    if isinstance(value, Tensor):
        return "tensor", (value.dtype, value.shape)
    return ("name", value.name) if name_of(value) else ("plain", type(value))


def _compare_scalars(path: _Path, one: Any, other: Any) -> Iterator[Difference]:
    if isinstance(one, float):
        if struct.pack("d", one) != struct.pack("d", other):
            distance = Distance.between([one], [other])
            yield Difference(_text_of_path(path), _contrast(one, other), distance)
    elif not name_of(one) and one != other:
        yield Difference(_text_of_path(path), _contrast(one, other))


def _compare_data(path: _Path, one: Tensor | Blob, other: Any) -> Iterator[Difference]:
    if isinstance(one, Blob):
        if not elements.have_same_bytes(one, other):
            yield Difference(_text_of_path(path), "its bytes differ")
    elif not elements.have_same_elements(one, other):
        distance = elements.distance_between(one, other)
        amount = f" by {distance.gap():.1e} of their size" if distance else ""
        text = f"its {one.form} values differ{amount}"
        yield Difference(_text_of_path(path), text, distance, math.prod(one.shape))


def _pairs_in(one: Any, other: Any, *, in_state: bool) -> Iterator[_Pair]:
    if isinstance(one, dict):
        yield from _pairs_in_mappings(one, other, in_state=in_state)
    elif isinstance(one, (list, tuple)):
        yield from _pairs_by_index(one, other)
    elif _is_set(one) and _is_set(other):
        left, right = (((member, None) for member in _members_of(side)) for side in (one, other))
        yield from _pairs_by_key(left, right)
    else:
        # The first argument or state usually holds the content, and goes by the object's own name.
        for pair in _pairs_by_index(one.arguments, other.arguments):
            yield pair._replace(name="" if pair.name == "0" else f"(argument {pair.name})")
        yield from _pairs_in_mappings(one.entries, other.entries, in_state=in_state)
        yield from _pairs_by_index(one.elements, other.elements)
        for pair in _pairs_by_index(one.states, other.states):
            name = "" if pair.name == "0" else f"(state {pair.name})"
            yield pair._replace(name=name, is_state=True)
        yield from _pairs_by_key(one.named.items(), other.named.items())


def _pairs_in_mappings(
    one: dict[Any, Any], other: dict[Any, Any], *, in_state: bool
) -> Iterator[_Pair]:
    """The order of the keys counts, as among a model's layers, unless all values are tensors."""
    is_ordered = in_state or not all(map(_is_array, one.values()))
    return _pairs_by_key(one.items(), other.items(), is_ordered=is_ordered)


def _pairs_by_index(one: Any, other: Any) -> Iterator[_Pair]:
    for at in range(max(len(one), len(other))):
        left, right = (side[at] if at < len(side) else _ABSENT for side in (one, other))
        yield _Pair(str(at), left, right)


def _pairs_by_key(
    one: Iterable[tuple[Any, Any]], other: Iterable[tuple[Any, Any]], *, is_ordered: bool = False
) -> Iterator[_Pair]:
    """Matched keys are compared in full, like values."""
    left, right = _by_summary(one), _by_summary(other)
    # A missing entry is reported by itself, and would shift all that follow it.
    compares_positions = is_ordered and left.keys() == right.keys()
    positions = {summary: at for at, summary in enumerate(right)}
    for at, summary in enumerate(left | right):
        left_key, left_value = left.get(summary, (_ABSENT, _ABSENT))
        right_key, right_value = right.get(summary, (_ABSENT, _ABSENT))
        key = right_key if left_key is _ABSENT else left_key
        name = key if isinstance(key, str) else text_of(key)
        if compares_positions and at != positions[summary]:
            yield _Pair(f"(the position of {name})", at, positions[summary])
        if summary in left and summary in right:
            yield _Pair(name, left_key, right_key)
        yield _Pair(name, left_value, right_value)


def _by_summary(entries: Iterable[tuple[Any, Any]]) -> dict[tuple[int, int], tuple[Any, Any]]:
    """Keys with one summary, such as tensors of one shape, are matched in their order."""
    counts: Counter[int] = Counter()
    result = {}
    for key, value in entries:
        summary = _summary_of(key, _KEY_DEPTH)
        counts[summary] += 1
        result[summary, counts[summary]] = key, value
    return result


def _summary_of(value: Any, depth: int) -> int:
    """A hash that is the same for equal values, even if they are objects of two files."""
    if isinstance(value, (str, bytes, int, float)):
        return hash((type(value), value if isinstance(value, (str, bytes)) else repr(value)))
    if isinstance(value, Tensor) and not value.shape:
        return hash(value.data.read())
    if depth == 0 or not isinstance(value, _CONTAINERS):
        return hash(_kind_of(value))
    parts: Iterable[Any]
    if isinstance(value, dict):
        parts = value.items()
    elif _is_set(value):
        parts = _members_of(value)
    else:
        parts = [*value.arguments, *value.states] if isinstance(value, Object) else value
    summaries = [_summary_of(part, depth - 1) for part in parts]
    if isinstance(value, dict) or _is_set(value):
        summaries.sort()
    return hash((_kind_of(value), *summaries))


def _is_array(value: Any) -> bool:
    return isinstance(value, Object) and _ARRAY_FUNCTIONS.fullmatch(value.kind) is not None


def _is_set(value: Any) -> bool:
    """Pickles before protocol 4 hold a set as a call with a list, in an order that varies."""
    match value:
        case Object(kind=kind, arguments=[list()], states=[], elements=[]):
            return kind in _PICKLED_SETS and not value.entries and not value.named
    return isinstance(value, (set, frozenset))


def _members_of(value: Any) -> Any:
    return value.arguments[0] if isinstance(value, Object) else value


def _contrast(one: Any, other: Any) -> str:
    return f"it is {text_of(other)}, not {text_of(one)}"


def text_of(value: Any) -> str:
    """Describes a value of a graph in a few words."""
    if isinstance(value, Tensor):
        return value.form
    if isinstance(value, Object):
        first = value.arguments[0] if value.arguments else None
        return first.form if isinstance(first, Tensor) else value.kind
    if isinstance(value, Blob):
        return f"{value.size} bytes"
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        return f"a {type(value).__name__} of {len(value)}"
    return name_of(value) or reprlib.repr(value)


def _text_of_path(path: _Path) -> str:
    names = []
    while path is not None:
        path, name = path
        names.append(name)
    return "/".join(reversed(names)) or "(the saved object)"
