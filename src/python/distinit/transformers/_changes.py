"""Finds, undoes and replays what a micro-batch does to a nest of dictionaries, lists and numbers.

A micro-batch may append to a list, add to a number or a tensor, and do either in a dictionary. What
cannot be replayed in another order raises `ValueError`, which says what was done.
"""

import math
import operator
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import numpy
from torch import Tensor

from distinit.torch._host_copies import start_copy_to_host

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Change(NamedTuple):
    kind: Literal["entries", "append", "add", "set"]
    # The changes by key, the new items, the difference, or the new value.
    content: Any


class Noted(NamedTuple):
    """A value, and what it held when the micro-batch began."""

    value: Any
    content: Any
    # For a list, what shows whether one of its items has been changed in place.
    marks: Any = None


def note(value: Any) -> Noted:
    if isinstance(value, dict):
        return Noted(value, {key: note(item) for key, item in value.items()})
    if isinstance(value, list):
        return Noted(value, list(value), _marks_of(value))
    return Noted(value, value.clone() if isinstance(value, Tensor) else plain(value))


def find_change(before: Noted, now: Any) -> Change | None:
    if isinstance(before.value, dict) and isinstance(now, dict):
        found = (
            (key, find_change(before.content.get(key) or note(_start_of(item)), item))
            for key, item in now.items()
        )
        changes = {key: change for key, change in found if change}
        return Change("entries", changes) if changes else None
    if isinstance(before.value, list) and isinstance(now, list):
        return _change_of_list(before, now)
    if now is before.value and not isinstance(now, Tensor):
        return None
    if not (_is_number(before.value) and _is_number(now)):
        return Change("set", plain(now))
    if isinstance(before.content, Tensor):
        if getattr(now, "shape", None) != before.content.shape:
            raise ValueError("changed the shape of a tensor")
    elif not math.isfinite(before.content):
        raise ValueError(f"replaced the number {before.content}")
    return Change("add", plain(now - before.content))


def restore(before: Noted) -> Any:
    """Gives the noted value its earlier content, in place, and returns it."""
    value, content, _ = before
    if isinstance(value, dict):
        _replace_entries(value, {key: restore(noted) for key, noted in content.items()})
    elif isinstance(value, list):
        value[:] = content
    elif isinstance(value, Tensor):
        value.data = content
    return value


def changed(value: Any, change: Change) -> Any:
    """Applies `change`, in place where possible, and returns the result."""
    kind, content = change
    if kind == "entries":
        for key, inner in content.items():
            start = {"entries": {}, "append": [], "add": 0, "set": None}[inner.kind]
            value[key] = changed(_entry(value, key, start), inner)
        return value
    if kind == "append":
        value.extend(content)
        return value
    return value + _placed_like(value, content) if kind == "add" else refilled(value, content)


def refilled(value: Any, content: Any) -> Any:
    """Keeps the containers, such as a `defaultdict`, and replaces what they hold."""
    if isinstance(value, dict) and isinstance(content, dict):
        entries = {key: refilled(_entry(value, key, None), item) for key, item in content.items()}
        _replace_entries(value, entries)
        return value
    if isinstance(value, list) and isinstance(content, list):
        value[:] = content
        return value
    return _placed_like(value, content)


def plain(value: Any) -> Any:
    """Copies into the types that a checkpoint can hold without running code when it is loaded."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if isinstance(value, Tensor):
        return start_copy_to_host(value) if value.is_cuda else value.detach().clone()
    if isinstance(value, numpy.generic):
        return value.item()
    raise ValueError(f"put a {type(value).__name__} there")


def mark_of(tensor: Tensor) -> tuple[int, int]:
    """It changes when the tensor is replaced, or is written in place."""
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def _change_of_list(before: Noted, now: list[Any]) -> Change | None:
    items = before.content
    has_kept_items = len(now) >= len(items) and all(map(operator.is_, items, now))
    if _marks_of(items) != before.marks or (now is before.value and not has_kept_items):
        raise ValueError("changed or removed an item of a list")
    if not has_kept_items:
        return Change("set", plain(now))
    return Change("append", plain(now[len(items) :])) if len(now) > len(items) else None


def _marks_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _marks_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # A long list of numbers needs no walk in Python.
        has_only_scalars = _SCALARS.issuperset(map(type, value))
        return list(value) if has_only_scalars else list(map(_marks_of, value))
    return mark_of(value) if isinstance(value, Tensor) else plain(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | numpy.number | Tensor) and not isinstance(value, bool)


def _start_of(value: Any) -> Any:
    """What a new entry of a dictionary is taken to have started from."""
    if isinstance(value, dict):
        return {}
    return [] if isinstance(value, list) else 0 if _is_number(value) else None


def _replace_entries(dictionary: dict[Any, Any], entries: dict[Any, Any]) -> None:
    dictionary.clear()
    # `Counter.update` would add, and `dict.update` would bypass an `OrderedDict`'s order.
    for key, item in entries.items():
        dictionary[key] = item


def _entry(dictionary: dict[Any, Any], key: Any, start: Any) -> Any:
    return dictionary[key] if isinstance(dictionary, defaultdict) else dictionary.get(key, start)


def _placed_like(value: Any, content: Any) -> Any:
    are_tensors = isinstance(value, Tensor) and isinstance(content, Tensor)
    return content.to(value.device) if are_tensors else content
