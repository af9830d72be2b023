"""Finds a layer whose writes may depend on a counter that is not one of its buffers.

A layer's plain attributes are undone only in a micro-batch that also changes its tensors. Otherwise
they stay, since they may be a total that the program adds up over the ranks later. So a counter
that moves in between follows this rank's share of the micro-batches. If the layer's tensors are
changed after that, as by a codebook that is reset at every tenth call, the result is not known to
be right.
"""

from collections.abc import Mapping
from typing import Any

from distinit import _strict
from distinit._core import Group


class Counters:
    """Of one module, through all its steps."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # By layer, an attribute that has moved in a micro-batch and was not undone.
        self._moved: dict[str, str] = {}
        self._problem = ""

    def note_moves(self, path: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        for key, value in now.items():
            is_number = type(value) in (int, float) and type(before.get(key)) in (int, float)
            if is_number and value != before[key]:
                self._moved[path] = key

    def note_change(self, path: str) -> None:
        """For a layer whose tensors a micro-batch has changed."""
        if key := self._moved.get(path):
            self._problem = (
                f"a micro-batch has changed a tensor of {path or 'the model'!r}, whose attribute"
                f" {key!r} has moved in an earlier micro-batch, and so depends on the number of"
                " ranks; keep that number in a buffer, with register_buffer"
            )

    def refuse_any_change(self) -> None:
        """After a step's micro-batches."""
        problem, self._problem = self._problem, ""
        if problem:
            _strict.refuse(self._group, problem)
