"""The parts of a model that training has changed, and that the framework's checkpoint leaves out.

Examples are a buffer that is not persistent, the running statistics of the base model under LoRA,
a layer that a callback has unfrozen, and a temperature that is a plain attribute. They are found
by comparing the model with what it was when the training began. What has not changed is not saved,
since the resumed script builds it again.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from distinit.torch._weights import fingerprints_of, tensors_of, unsaved_buffer_names


class Baseline:
    """A model as its script has built it, before any checkpoint is loaded into it."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._fingerprints = fingerprints_of(module)
        self._requires_grad = _requires_grad_of(module)
        self._attributes = {path: _numbers_of(layer) for path, layer in module.named_modules()}

    def unsaved_state(
        self, fingerprints: Mapping[str, str], is_saved: Callable[[str], bool]
    ) -> dict[str, Any]:
        """The argument for `restore`, which is empty for most models.

        `fingerprints` are the model's current ones. `is_saved` tells by its name whether the
        framework has saved a tensor of `state_dict()`.
        """
        tensors, unsaved_buffers = tensors_of(self.module), unsaved_buffer_names(self.module)
        changed = [name for name in tensors if fingerprints[name] != self._fingerprints.get(name)]
        changed_buffers = dict(self.module.named_buffers()).keys() & changed
        state = {
            "tensors": {
                name: tensors[name].detach().to("cpu", copy=True)
                for name in changed
                if name in unsaved_buffers or not is_saved(name)
            },
            "requires_grad": {
                name: value
                for name, value in _requires_grad_of(self.module).items()
                if value != self._requires_grad.get(name, value)
            },
            "attributes": self._changed_attributes(
                {name.rpartition(".")[0] for name in changed_buffers}
            ),
        }
        return {part: values for part, values in state.items() if values}

    def _changed_attributes(self, layers_with_changed_buffers: set[str]) -> dict[str, float]:
        """A whole number or a flag often describes a cache or a hook, which cannot be saved. So it
        counts as state only beside a buffer that has changed, as the position in a queue does.
        """
        return {
            f"{path}.{name}": value
            for path, layer in self.module.named_modules()
            for name, value in _numbers_of(layer).items()
            if value != self._attributes.get(path, {}).get(name)
            and (type(value) is float or path in layers_with_changed_buffers)
        }


def restore(module: torch.nn.Module, state: Mapping[str, Any], device: torch.device) -> None:
    """`device` is for a buffer that the model does not have yet.

    What has no layer in this model is left out. The check of the loaded weights then names it.
    """
    layers = dict(module.named_modules())
    for part, values in state.items():
        for full_name, value in values.items():
            path, _, name = full_name.rpartition(".")
            layer = layers.get(path)
            if layer is None:
                continue
            if part == "attributes":
                setattr(layer, name, value)
            elif part == "tensors":
                _restore_tensor(layer, name, value, device)
            elif (parameter := getattr(layer, name, None)) is not None:
                parameter.requires_grad_(value)


def _restore_tensor(
    layer: torch.nn.Module, name: str, value: torch.Tensor, device: torch.device
) -> None:
    own = getattr(layer, name, None)
    if own is not None and (own.dtype, own.shape) == (value.dtype, value.shape):
        own.data.copy_(value)
    elif name in layer._buffers:
        layer._buffers[name] = value.to(device if own is None else own.device, copy=True)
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
