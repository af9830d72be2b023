"""Refuses a change to a model's tensors that may depend on a counter outside its buffers.

A layer's plain attributes are undone only after a micro-batch that also changes the layer's
tensors. Otherwise they stay, since they may be totals that the program sums over the ranks later.
Such a counter counts only this rank's micro-batches. If the layer later changes its tensors, as a
codebook does that is reset at every tenth call, the result may depend on the number of ranks. A
tensor attribute that is written in place counts as a counter too, since it cannot be undone.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from distinit import _strict
from distinit._core import Group


class Counters:
    """Remembers through all steps which layers of one module have such a counter."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # By the path of a layer, an attribute that a micro-batch has changed and that was not
        # undone.
        self._moved: dict[str, str] = {}
        # The layers' plain tensors: the layer, the name, the tensor and its count of writes.
        self._tensors: list[tuple[str, str, torch.Tensor, int]] = []
        self._problem = ""

    def begin_step(self, layers: Mapping[str, torch.nn.Module]) -> None:
        self._problem = ""
        self._tensors = [
            (path, key, value, value._version)
            for path, layer in layers.items()
            if torch.Tensor in map(type, vars(layer).values())
            for key, value in vars(layer).items()
            if type(value) is torch.Tensor and not (value.requires_grad or value.is_inference())
        ]

    def release(self) -> None:
        self._tensors = []

    def note_moves(self, path: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Notes the layer's numbers that differ between its attributes `before` and `now`."""
        for key, value in now.items():
            is_number = type(value) in (int, float) and type(before.get(key)) in (int, float)
            if is_number and value != before[key]:
                self._moved[path] = key

    def note_writes(self) -> None:
        """Notes the plain tensors that have been written in place since the step began."""
        for path, key, tensor, version in self._tensors:
            if tensor._version != version:
                self._moved[path] = key

    def has_any(self) -> bool:
        return bool(self._moved)

    def end_micro_batch(self, changed_layers: Collection[str]) -> None:
        """`changed_layers` hold a tensor that the micro-batch has changed, at any depth."""
        for path, key in self._moved.items():
            if path in changed_layers:
                self._problem = (
                    f"a micro-batch has changed a tensor in {path or 'the model'!r}, whose"
                    f" attribute {key!r} moves from one micro-batch to the next, so the result may"
                    " depend on the number of ranks; keep that value in a buffer, with"
                    " register_buffer, or set it between steps"
                )

    def refuse_any_change(self) -> None:
        """Refuses the step if a micro-batch has changed a tensor in a layer that has a counter."""
        problem, self._problem = self._problem, ""
        if problem:
            _strict.refuse(self._group, problem)
