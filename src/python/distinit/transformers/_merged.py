"""Merges what micro-batches add to a Trainer's attributes, as if one process had run them all.

Each micro-batch finds the attributes as they were when its step or evaluation began. Its changes
are taken out when it ends. All ranks then apply the changes of all micro-batches, in their order.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy
import transformers
from torch import Tensor

from distinit import _strict
from distinit._core import Context
from distinit._errors import bad_input
from distinit.accelerate._state import without_collectives
from distinit.torch._host_copies import start_copy_to_host

# A larger dictionary is taken for data, and is not searched for metrics that nobody has declared.
_MOST_ENTRIES_SEARCHED = 256


class Change(NamedTuple):
    """What a micro-batch has done to one value."""

    kind: Literal["entries", "append", "add", "set"]
    # The changes by key, the new items, the difference, or the new value.
    content: Any


class _Before(NamedTuple):
    """A value, and what it held when the micro-batch began."""

    value: Any
    content: Any


class MergedAttributes:
    """The attributes that a Trainer's class names in `merged_attributes`."""

    def __init__(self, trainer: transformers.Trainer, dist: Context) -> None:
        self._trainer = trainer
        self._dist = dist
        # A subclass's names join those of its bases.
        declared = (vars(kind).get("merged_attributes", ()) for kind in type(trainer).__mro__)
        self._names = list(dict.fromkeys(name for names in declared for name in _listed(names)))

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, Change]]:
        """Wraps a micro-batch. The dictionary has its changes once the block has ended.

        Tensors in them come from `start_copy_to_host`.
        """
        changes: dict[str, Change] = {}
        if not self._names:
            with without_collectives():
                yield changes
            return
        attributes, extents = vars(self._trainer), self._extents_of_others()
        before = {name: _note(value) for name, value in self._values().items()}
        try:
            yield changes
        finally:
            for name, noted in before.items():
                if change := _take_change(noted, attributes[name]):
                    changes[name] = change
                attributes[name] = noted.value
        self._refuse_other_changes(extents)

    def apply(self, changes: Mapping[str, Change]) -> None:
        attributes = vars(self._trainer)
        for name, change in changes.items():
            attributes[name] = _changed(attributes[name], change)

    def state_dict(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in self._values().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._names:
            vars(self._trainer)[name] = _refilled(vars(self._trainer)[name], state[name])

    def _values(self) -> dict[str, Any]:
        attributes = vars(self._trainer)
        for name in self._names:
            if name not in attributes:
                raise bad_input(
                    f"merged_attributes names {name!r}, which this {type(self._trainer).__name__}"
                    " does not have; set it in the constructor"
                )
        return {name: attributes[name] for name in self._names}

    def _extents_of_others(self) -> dict[str, Any]:
        return {
            name: _extent(value)
            for name, value in vars(self._trainer).items()
            if name not in self._names
        }

    def _refuse_other_changes(self, extents: dict[str, Any]) -> None:
        """Accelerate's gathers cover one micro-batch here, so a stray total would be partial."""
        for name, extent in self._extents_of_others().items():
            before = extents.get(name)
            if before is not None and extent != before and repr(extent) != repr(before):
                _strict.refuse(
                    self._dist,
                    f"a micro-batch has changed the attribute {name!r} of"
                    f" {type(self._trainer).__name__}, so it would cover this rank's micro-batches"
                    " alone; name it in the class's merged_attributes, and only append or add",
                )


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | numpy.number | Tensor) and not isinstance(value, bool)


def _note(value: Any) -> _Before:
    if isinstance(value, dict):
        return _Before(value, {key: _note(item) for key, item in value.items()})
    if not isinstance(value, list | deque):
        return _Before(value, value.clone() if isinstance(value, Tensor) else value)
    items = list(value)
    if isinstance(value, deque):
        # A full one drops an old item for each new one, so its length would not show those.
        value.clear()
    return _Before(value, items)


def _take_change(before: _Before, now: Any) -> Change | None:
    """Returns how `now` differs, and gives `before.value` its earlier content."""
    value, content = before
    if isinstance(value, dict) and isinstance(now, dict):
        changes = {
            key: _take_change(content.get(key) or _note(_start_of(item)), item)
            for key, item in now.items()
        }
        for key in content.keys() - now.keys():
            _take_change(content[key], None)
        value.clear()
        # `Counter.update` would add.
        dict.update(value, {key: noted.value for key, noted in content.items()})
        changes = {key: change for key, change in changes.items() if change}
        return Change("entries", changes) if changes else None
    if isinstance(value, list | deque):
        kept = len(content) if isinstance(value, list) else 0
        is_extended = isinstance(now, list | deque) and (
            kept == 0 or (now is value and len(now) >= kept)
        )
        change = Change("append", _plain(list(now)[kept:])) if is_extended else None
        change = change or Change("set", _plain(now))
        value.clear()
        value.extend(content)
        return change if change.kind == "set" or change.content else None
    if now is value and not isinstance(value, Tensor):
        return None
    if not (_is_number(value) and _is_number(now)):
        return Change("set", _plain(now))
    difference = _plain(now - content)
    if isinstance(value, Tensor):
        value.data.copy_(content)
    return Change("add", difference)


def _start_of(value: Any) -> Any:
    """What a new entry of a dictionary is taken to have started from."""
    if isinstance(value, dict):
        return {}
    return [] if isinstance(value, list | deque) else 0 if _is_number(value) else None


def _changed(value: Any, change: Change) -> Any:
    kind, content = change
    if kind == "entries":
        for key, inner in content.items():
            start = {"entries": {}, "append": [], "add": 0, "set": None}[inner.kind]
            value[key] = _changed(_entry(value, key, start), inner)
        return value
    if kind == "append":
        value.extend(content)
        return value
    if kind == "add":
        return value + _placed_like(value, content)
    return _refilled(value, content)


def _refilled(value: Any, content: Any) -> Any:
    """Keeps the containers, such as a `defaultdict`, and replaces what they hold."""
    if isinstance(value, dict) and isinstance(content, dict):
        entries = {key: _refilled(_entry(value, key, None), item) for key, item in content.items()}
        value.clear()
        dict.update(value, entries)
        return value
    if isinstance(value, list | deque) and isinstance(content, list):
        value.clear()
        value.extend(content)
        return value
    return _placed_like(value, content)


def _entry(dictionary: dict[Any, Any], key: Any, start: Any) -> Any:
    return dictionary[key] if isinstance(dictionary, defaultdict) else dictionary.get(key, start)


def _placed_like(value: Any, content: Any) -> Any:
    are_tensors = isinstance(value, Tensor) and isinstance(content, Tensor)
    return content.to(value.device) if are_tensors else content


def _plain(value: Any) -> Any:
    """Converts to the types that a checkpoint can hold without running code when it is loaded."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | deque | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if isinstance(value, Tensor):
        return start_copy_to_host(value) if value.is_cuda else value.detach().clone()
    if isinstance(value, numpy.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise bad_input(
        f"merged_attributes cannot hold a {type(value).__name__}; use numbers, strings and"
        " tensors, in lists and dictionaries"
    )


def _extent(value: Any, depth: int = 2) -> Any:
    """A summary that changes when a micro-batch appends or adds. It is None for other types."""
    if isinstance(value, list | deque):
        return len(value)
    if isinstance(value, dict) and depth > 0 and len(value) <= _MOST_ENTRIES_SEARCHED:
        extents = ((key, _extent(item, depth - 1)) for key, item in value.items())
        return {key: extent for key, extent in extents if extent}
    return value if type(value) in (int, float) else None
