"""Merges what micro-batches add to a Trainer's attributes, as if one process had run them all.

Each micro-batch finds the attributes as they were when its step or evaluation began. Its changes
are taken out when it ends. All ranks then apply the changes of all micro-batches, in their order.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers
from torch import Tensor

from distinit import _strict
from distinit._core import Context
from distinit._errors import bad_input
from distinit.accelerate._state import without_collectives
from distinit.transformers import _changes
from distinit.transformers._changes import Change

# A larger dictionary is taken for data, and is not searched for metrics that nobody has declared.
_MOST_ENTRIES_SEARCHED = 256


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
        before = self._for_each(lambda _, value: _changes.note(value))
        try:
            yield changes
            found = self._for_each(lambda name, value: _changes.find_change(before[name], value))
            changes |= {name: change for name, change in found.items() if change}
        finally:
            attributes.update({name: _changes.restore(noted) for name, noted in before.items()})
        self._refuse_other_changes(extents)

    def apply(self, changes: Mapping[str, Change]) -> None:
        attributes = vars(self._trainer)
        for name, change in changes.items():
            attributes[name] = _changes.changed(attributes[name], change)

    def state_dict(self) -> dict[str, Any]:
        return self._for_each(lambda _, value: _changes.plain(value))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._names:
            vars(self._trainer)[name] = _changes.refilled(vars(self._trainer)[name], state[name])

    def _for_each(self, work: Callable[[str, Any], Any]) -> dict[str, Any]:
        """Calls `work` with each attribute's name and value."""
        attributes, owner, results = vars(self._trainer), type(self._trainer).__name__, {}
        for name in self._names:
            if name not in attributes:
                raise bad_input(
                    f"merged_attributes names {name!r}, which this {owner} does not have; set it in"
                    " the constructor"
                )
            try:
                results[name] = work(name, attributes[name])
            except ValueError as error:
                raise bad_input(
                    f"the attribute {name!r} of {owner} cannot be merged, since the program has"
                    f" {error}; only append to lists and add to numbers or tensors, which may lie"
                    " in dictionaries"
                ) from error
        return results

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


def _extent(value: Any, depth: int = 2) -> Any:
    """A summary that changes when a micro-batch appends or adds. It is None for other types."""
    if isinstance(value, list | deque):
        return len(value)
    if isinstance(value, Tensor):
        return _changes.mark_of(value)
    if isinstance(value, dict) and depth > 0 and len(value) <= _MOST_ENTRIES_SEARCHED:
        extents = ((key, _extent(item, depth - 1)) for key, item in value.items())
        return {key: extent for key, extent in extents if extent}
    return value if type(value) in (int, float) else None
