"""The parts of a model that training has changed, and that the framework's checkpoint leaves out.

Examples are a buffer that is not persistent, the running statistics of the base model under LoRA,
a layer that a callback has unfrozen, and a temperature that is a plain attribute. They are found
by comparing the model with what it was when the training began. What has not changed is not saved,
since the resumed script builds it again.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from distinit.torch._weights import fingerprints_of, tensors_of, unsaved_buffer_names


class Baseline:
    """Remembers a model as its script has built it, to tell later what training has changed.

    An adapter keeps one for as long as it lives. It calls `note_model` before it loads a
    checkpoint or trains, and `note_attributes` after the hooks that start a training.
    """

    def __init__(self) -> None:
        self.module: Any = None
        self._fingerprints: dict[str, str] = {}
        self._requires_grad: dict[str, bool] = {}
        # By the path of a layer, its attributes that are numbers.
        self._numbers: dict[str, dict[str, float]] | None = None

    def note_model(self, module: torch.nn.Module) -> None:
        """Only the first call for a module counts, so a second training keeps the baseline."""
        if module is not self.module:
            self.module, self._numbers = module, None
            self._fingerprints = fingerprints_of(module)
            self._requires_grad = _requires_grad_of(module)

    def is_as_built(self, name: str, fingerprint: str) -> bool:
        """Whether the tensor with that name and fingerprint still has its first values."""
        return self._fingerprints.get(name) == fingerprint

    def note_attributes(self) -> None:
        """Records the layers' numbers once. What a start hook sets, like a clock, is not state."""
        if self._numbers is None:
            self._numbers = {
                path: _numbers_of(layer) for path, layer in self.module.named_modules()
            }

    def unsaved_state(
        self, fingerprints: Mapping[str, str], is_saved: Callable[[str], bool]
    ) -> dict[str, Any]:
        """Returns what has changed and is not saved, for `restore`. It is empty for most models.

        `fingerprints` are the model's current ones, and only those tensors are considered.
        `is_saved` tells by its name whether the framework has saved a tensor of `state_dict()`.
        """
        tensors, unsaved_buffers = tensors_of(self.module), unsaved_buffer_names(self.module)
        changed = [
            name
            for name in tensors
            if name in fingerprints and not self.is_as_built(name, fingerprints[name])
        ]
        changed_buffers = dict(self.module.named_buffers()).keys() & changed
        buffer_owners = {name.rpartition(".")[0] for name in changed_buffers}
        state = {
            "tensors": {
                name: _copy_on_host(tensors[name])
                for name in changed
                if name in unsaved_buffers or not is_saved(name)
            },
            "requires_grad": {
                name: value
                for name, value in _requires_grad_of(self.module).items()
                if value != self._requires_grad.get(name, value)
            },
            "attributes": dict(self._changed_numbers(buffer_owners)),
            "tensor_attributes": dict(self._tensor_attributes(buffer_owners)),
        }
        return {part: values for part, values in state.items() if values}

    def _changed_numbers(self, buffer_owners: set[str]) -> Iterator[tuple[str, float]]:
        """Yields the layers' numbers that have changed and count as state.

        An integer or a flag often describes a cache or a hook, which cannot be saved. So it counts
        only in a layer whose buffers have changed, as the position in a queue does.
        """
        if self._numbers is None:
            return
        for path, layer in self.module.named_modules():
            for name, value in _numbers_of(layer).items():
                before = self._numbers.get(path, {}).get(name)
                if value != before and (type(value) is float or path in buffer_owners):
                    yield f"{path}.{name}", value

    def _tensor_attributes(self, buffer_owners: set[str]) -> Iterator[tuple[str, Any]]:
        """Yields the attributes of `buffer_owners` that are tensors, or tuples of tensors.

        Each value says whether it is a tuple, and for each tensor whether it is on a GPU.
        """
        for path in sorted(buffer_owners):
            for name, value in vars(self.module.get_submodule(path)).items():
                items = value if type(value) is tuple else (value,)
                if items and all(type(item) is Tensor and not item.requires_grad for item in items):
                    copies = [(_copy_on_host(item), item.is_cuda) for item in items]
                    yield f"{path}.{name}", (items is value, copies)


def restore_tensors(module: torch.nn.Module, state: Mapping[str, Any], gpu: torch.device) -> None:
    """Restores the parameters and buffers in `state`. `gpu` is the rank's device."""
    for layer, name, value in _entries(module, state, "tensors"):
        _restore_tensor(layer, name, value, gpu)
    for layer, name, value in _entries(module, state, "requires_grad"):
        if (parameter := getattr(layer, name, None)) is not None:
            parameter.requires_grad_(value)


def restore(module: torch.nn.Module, state: Mapping[str, Any], gpu: torch.device) -> None:
    """Restores the tensors and the attributes. Call `Baseline.note_attributes` first."""
    restore_tensors(module, state, gpu)
    for layer, name, value in _entries(module, state, "attributes"):
        setattr(layer, name, value)
    for layer, name, (is_tuple, copies) in _entries(module, state, "tensor_attributes"):
        items = tuple(item.to(gpu if is_on_gpu else "cpu", copy=True) for item, is_on_gpu in copies)
        setattr(layer, name, items if is_tuple else items[0])


def _entries(
    module: torch.nn.Module, state: Mapping[str, Any], part: str
) -> Iterator[tuple[torch.nn.Module, str, Any]]:
    """Yields layer, name and value. A missing layer is skipped, and `require_loaded` reports it."""
    layers = dict(module.named_modules())
    for full_name, value in state.get(part, {}).items():
        path, _, name = full_name.rpartition(".")
        if path in layers:
            yield layers[path], name, value


def _copy_on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _restore_tensor(
    layer: torch.nn.Module, name: str, value: torch.Tensor, device: torch.device
) -> None:
    current = getattr(layer, name, None)
    if current is not None and (current.dtype, current.shape) == (value.dtype, value.shape):
        current.data.copy_(value)
    elif name in layer._buffers:
        layer._buffers[name] = value.to(device if current is None else current.device, copy=True)
    elif not hasattr(layer, name):
        layer.register_buffer(name, value.to(device, copy=True), persistent=False)


def _requires_grad_of(module: torch.nn.Module) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in module.named_parameters()}


def _numbers_of(layer: torch.nn.Module) -> dict[str, float]:
    return {
        name: value
        for name, value in vars(layer).items()
        if type(value) in (bool, int, float) and name != "training"
    }
