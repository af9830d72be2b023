"""Finds a write to a model that may depend on a counter which is not one of its buffers.

A layer's plain attributes are undone only in a micro-batch that also changes its tensors, or those
of a layer below it. Otherwise they stay, since they may be a total that the program adds up over
the ranks later. So a counter that moves in between follows this rank's share of the micro-batches.
If the tensors are changed after that, as by a codebook that is reset at every tenth call, the
result is not known to be right. The same holds for a plain tensor that is written in place, since
it has no copy.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from distinit import _strict
from distinit._core import Group


class Counters:
    """Of one module, through all its steps."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # By layer, an attribute that has moved in a micro-batch and was not undone.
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
        for key, value in now.items():
            is_number = type(value) in (int, float) and type(before.get(key)) in (int, float)
            if is_number and value != before[key]:
                self._moved[path] = key

    def end_micro_batch(self, changed_layers: Collection[str]) -> None:
        """`changed_layers` hold a tensor that the micro-batch has changed, at any depth."""
        for path, key, tensor, version in self._tensors:
            if tensor._version != version:
                self._moved[path] = key
        for path, key in self._moved.items():
            if path in changed_layers:
                self._problem = (
                    f"a micro-batch has changed a tensor in {path or 'the model'!r}, whose"
                    f" attribute {key!r} moves from one micro-batch to the next, so the result may"
                    " depend on the number of ranks; keep that value in a buffer, with"
                    " register_buffer, or set it between steps"
                )

    def refuse_any_change(self) -> None:
        """After a step's micro-batches."""
        problem, self._problem = self._problem, ""
        if problem:
            _strict.refuse(self._group, problem)
