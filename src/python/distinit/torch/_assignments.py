"""Undoes and redoes what a micro-batch assigns to a model. The C++ driver undoes writes in place.

A micro-batch may give a tensor new memory (`weight.data = ...`), put another tensor into a layer
(`self.center = ...`), or freeze a parameter. A layer whose tensors change often updates plain
attributes with them, such as a queue's position, and so may the layers above it. Those attributes
are undone too, since the model would otherwise be inconsistent.
"""

import io
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from distinit import _core
from distinit._errors import bad_input, printable
from distinit.torch._counters import Counters
from distinit.torch._snapshot import Snapshot

# The three dictionaries in which a layer keeps its state.
_PARAMETERS, _BUFFERS, _ATTRIBUTES = "_parameters", "_buffers", "__dict__"
_PLAIN_TYPES = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device)
_FIXED_IF_TRAINED = ("dtype", "shape", "device")
# Marks an entry that a layer does not have, since None is a valid value.
_ABSENT: Any = object()

# A change is one of these:
#   ("memory", name of the tensor, form)
#   ("requires_grad", name of the tensor, value)
#   ("tensor", path of the layer, kind of dictionary, key, form, is persistent)
#   ("value", path of the layer, kind of dictionary, key, value, is on a GPU, is persistent)
#   ("removed", path of the layer, kind of dictionary, key)
# A form is a type, a shape, strides and whether the tensor is on a GPU.
# The driver sends the values of the "memory" and "tensor" changes.
_Change = tuple[Any, ...]


class Assignments:
    """Tracks the assignments to a model during one step.

    After each micro-batch, `undo` puts the model back and describes the changes in bytes. After the
    step, every rank calls `redo` with the description from micro-batch 0. `snapshot` is the model
    as the step began, and `gpu` is the rank's device.
    """

    def __init__(self, snapshot: Snapshot, gpu: torch.device, counters: Counters) -> None:
        self._snapshot = snapshot
        self._gpu = gpu
        self._counters = counters
        self._paths = list(snapshot.layers)
        # For each kind of dictionary, a copy of each layer's.
        self._saved = {
            **snapshot.registries,
            _ATTRIBUTES: _core.copy_dictionaries(snapshot.layer_list, _ATTRIBUTES),
        }
        # The types of all layers' attributes, which spare most models a search through them.
        self.attribute_types = _core.types_of_values(self._saved[_ATTRIBUTES])
        counters.begin_step(snapshot.layers if Tensor in self.attribute_types else {})
        self._requires_grad = snapshot.requires_grad
        # The values that this rank's first micro-batch has assigned, by the name of their tensor.
        self._kept: dict[str, Tensor] = {}
        self._keeps_values = False

    def undo(
        self, find_written: Callable[[], list[int]], keeps_values: bool
    ) -> tuple[bytes, list[int]]:
        """Returns the description of the changes, and the indices of the assigned tensors.

        `find_written` returns the indices of the tensors that were written in place, and may wait
        for the GPU. With `keeps_values`, the assigned values are copied, so that `redo` can use
        them on this rank.
        """
        snapshot, saved_attributes = self._snapshot, self._saved[_ATTRIBUTES]
        self._keeps_values = keeps_values
        self._counters.note_writes()
        with_new_attributes = _core.changed_dictionaries(
            snapshot.layer_list, _ATTRIBUTES, saved_attributes
        )
        has_assigned = not snapshot.is_current()
        # A write in place matters here only if it may go with a plain attribute.
        depends_on_writes = (
            has_assigned
            or self._counters.has_any()
            or any(map(self._new_plain_attributes, with_new_attributes))
        )
        written = find_written() if depends_on_writes else []

        tensors = snapshot.tensors
        # The ids of the tensors that were assigned, and of those that changed in another way.
        assigned: set[int] = set()
        otherwise_changed = {id(tensors[index]) for index in written}
        changes: list[_Change] = []
        changed_layers: set[str] = set()
        if has_assigned or written:
            snapshot.expect_changes()
            changes += [
                *self._undo_memories(assigned),
                *self._undo_requires_grad(otherwise_changed),
            ]
            for position, layer in enumerate(snapshot.layer_list):
                layer_changes = self._undo_tensors(position, assigned)
                held = (*layer._parameters.values(), *layer._buffers.values())
                if layer_changes or any(
                    id(tensor) in otherwise_changed or id(tensor) in assigned for tensor in held
                ):
                    changed_layers.update(_with_ancestors(self._paths[position]))
                changes += layer_changes
        for position in with_new_attributes:
            changes += self._undo_attributes(position, self._paths[position] in changed_layers)
        self._counters.end_micro_batch(changed_layers)
        if not changes:
            return b"", []
        # Unlike pickle, this keeps every kind of tensor, and loading it runs no code.
        torch.save(changes, description := io.BytesIO())
        indices = [index for index, tensor in enumerate(tensors) if id(tensor) in assigned]
        return description.getvalue(), indices

    def redo(self, description: bytes) -> list[str]:
        """Makes the changes. Returns the names of the tensors whose values the driver must send."""
        snapshot, renewed = self._snapshot, []
        by_name = {snapshot.name_of(index): tensor for index, tensor in enumerate(snapshot.tensors)}
        for action, place, *details in torch.load(io.BytesIO(description), weights_only=True):
            owners = by_name if action in ("memory", "requires_grad") else snapshot.layers
            owner = owners.get(place)
            if owner is None:
                raise bad_input(
                    f"micro-batch 0 has assigned to {place!r}, which this rank's module lacks; add"
                    " it on all ranks"
                )
            if action == "memory":
                owner.data = self._new_tensor(place, *details)
                renewed.append(place)
            elif action == "requires_grad":
                owner.requires_grad_(*details)
            elif action == "removed":
                getattr(owner, details[0]).pop(details[1], None)
            elif action == "tensor":
                kind, key, form, is_persistent = details
                renewed.append(_name_in(place, key))
                _put(owner, kind, key, self._new_tensor(renewed[-1], form), is_persistent)
            else:
                kind, key, value, is_on_gpu, is_persistent = details
                _put(owner, kind, key, value.to(self._gpu) if is_on_gpu else value, is_persistent)
        return renewed

    def release(self) -> None:
        """Frees the saved tensors."""
        self._saved, self._kept = {}, {}
        self._counters.release()

    def _undo_memories(self, assigned: set[int]) -> Iterator[_Change]:
        tensors, memories = self._snapshot.tensors, self._snapshot.memories
        for index, (tensor, memory) in enumerate(zip(tensors, memories, strict=True)):
            if memory is None or tensor.is_set_to(memory):
                continue
            # A gradient of another form would not fit the sum, so the driver must refuse that.
            fits = all(getattr(tensor, part) == getattr(memory, part) for part in _FIXED_IF_TRAINED)
            if fits or not self._requires_grad[index]:
                name = self._snapshot.name_of(index)
                yield "memory", name, self._keep(name, tensor)
                tensor.data = memory
                assigned.add(id(tensor))

    def _undo_requires_grad(self, switched: set[int]) -> Iterator[_Change]:
        for index, tensor in enumerate(self._snapshot.tensors):
            was_trainable = self._requires_grad[index]
            if tensor.requires_grad != was_trainable and tensor.is_leaf:
                yield "requires_grad", self._snapshot.name_of(index), not was_trainable
                tensor.requires_grad_(was_trainable)
                switched.add(id(tensor))

    def _undo_tensors(self, position: int, assigned: set[int]) -> list[_Change]:
        path, layer = self._paths[position], self._snapshot.layer_list[position]
        changes = []
        for kind in (_PARAMETERS, _BUFFERS):
            before, now = self._saved[kind][position], dict(getattr(layer, kind))
            for key in differing_keys(before, now):
                # A trained parameter that comes or goes is left for the driver to refuse.
                if kind == _BUFFERS or not (
                    _is_trained(before.get(key)) or _is_trained(now.get(key))
                ):
                    assigned.add(id(before.get(key)))
                    changes.append(self._undo_entry(path, layer, kind, key, before))
        return changes

    def _undo_attributes(self, position: int, has_changed: bool) -> list[_Change]:
        """`has_changed` says whether a tensor of the layer, or of one below it, has changed."""
        path, layer = self._paths[position], self._snapshot.layer_list[position]
        before = self._saved[_ATTRIBUTES][position]
        if has_changed:
            keys = self._new_plain_attributes(position)
            return [self._undo_entry(path, layer, _ATTRIBUTES, key, before) for key in keys]
        self._counters.note_moves(path, before, vars(layer))
        # The next micro-batch on this rank starts from these.
        self._saved[_ATTRIBUTES][position] = dict(vars(layer))
        return []

    def _new_plain_attributes(self, position: int) -> list[str]:
        before, now = self._saved[_ATTRIBUTES][position], vars(self._snapshot.layer_list[position])
        return [
            key
            for key in differing_keys(before, now)
            if is_plain_attribute(before.get(key)) and is_plain_attribute(now.get(key))
        ]

    def _undo_entry(
        self, path: str, layer: torch.nn.Module, kind: str, key: str, before: dict[str, Any]
    ) -> _Change:
        entries = getattr(layer, kind)
        value = dict(entries).get(key, _ABSENT)
        if key in before:
            entries[key] = before[key]
        else:
            del entries[key]
        if value is _ABSENT:
            # Restore the order of the entries, which is that of `buffers()` and so of any sum over
            # them.
            entries.update({name: entries.pop(name) for name in before if name in entries})
            return "removed", path, kind, key
        is_persistent = key not in layer._non_persistent_buffers_set
        if not isinstance(value, Tensor):
            return "value", path, kind, key, value, False, is_persistent
        if kind != _ATTRIBUTES and value.layout == torch.strided and not value.is_quantized:
            return "tensor", path, kind, key, self._keep(_name_in(path, key), value), is_persistent
        return "value", path, kind, key, value.detach().cpu().clone(), value.is_cuda, is_persistent

    def _keep(self, name: str, tensor: Tensor) -> tuple[Any, ...]:
        """Copies the tensor if values are kept, and returns its form.

        The copy shares no memory with another tensor, just as on the ranks that receive it.
        """
        if self._keeps_values:
            self._kept[name] = tensor.detach().clone()
        return _form_of(tensor)

    def _new_tensor(self, name: str, form: tuple[Any, ...]) -> Tensor:
        kept = self._kept.pop(name, None)
        if kept is not None and _form_of(kept) == form:
            return kept
        dtype, shape, strides, is_on_gpu = form
        place = self._gpu if is_on_gpu else "cpu"
        return torch.empty_strided(shape, strides, dtype=dtype, device=place)


def _put(layer: torch.nn.Module, kind: str, key: str, value: Any, is_persistent: bool) -> None:
    if kind == _PARAMETERS and value is not None:
        value = torch.nn.Parameter(value, requires_grad=False)
    if kind == _BUFFERS and not is_persistent:
        layer._non_persistent_buffers_set.add(key)
    getattr(layer, kind)[key] = value


def differing_keys(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The keys that only one dictionary has, or whose values are not the same object."""
    # A TorchScript module has only a dictionary-like wrapper.
    now = dict(now)
    return [key for key in before | now if before.get(key, _ABSENT) is not now.get(key, _ABSENT)]


def _form_of(tensor: Tensor) -> tuple[Any, ...]:
    """The strides are those of a dense copy."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return tensor.dtype, tuple(tensor.shape), strides, tensor.is_cuda


def _with_ancestors(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def _name_in(path: str, key: str) -> str:
    return printable(f"{path}.{key}" if path else key)


def _is_trained(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def is_plain_attribute(value: Any) -> bool:
    """Whether an attribute is simple state, which can be undone and sent to other ranks.

    A tensor that is part of a graph is not, since each forward pass computes it again.
    """
    if isinstance(value, Tensor):
        return type(value) is Tensor and not value.requires_grad
    if type(value) in (tuple, torch.Size):
        return all(type(item) in _PLAIN_TYPES for item in value)
    return type(value) in _PLAIN_TYPES
