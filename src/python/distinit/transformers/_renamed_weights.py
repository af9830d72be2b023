"""Loads the weights of a model that saves its tensors under other names, or in other shapes.

`save_pretrained` converts them to the layout of the model's first release, as it does with
Mixtral's experts. `from_pretrained` converts them back, but Trainer's resume does not.
"""

import copy
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from distinit._patching import replaced


def read_converted_weights(model: torch.nn.Module, folder: Path) -> dict[str, Any] | None:
    """A `state_dict` under the model's own names, or None if saving it converts nothing."""
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    conversions, files = _conversions_of(model), weight_files_in(folder)
    if not conversions or not files:
        return None
    stored: dict[str, torch.Tensor] = {}
    for file in files:
        stored |= safetensors.torch.load_file(file)

    converted: dict[str, Any] = {}

    # Transformers would give the model new parameters, which the optimizer would not know.
    def collect(_model: object, name: str, value: torch.Tensor, *_: object) -> None:
        converted[name] = value

    # A view of the model, since the conversion records on it what it has used.
    view = copy.copy(model)
    config = LoadStateDictConfig(weight_mapping=copy.deepcopy(conversions))
    with replaced(core_model_loading, set_param_for_module=collect, tqdm=lambda items, **_: items):
        result, _ = core_model_loading.convert_and_load_state_dict_in_model(view, stored, config)
    # `load_state_dict` then reports these as unexpected.
    return dict.fromkeys(result.unexpected_keys) | converted


def weight_files_in(folder: Path) -> list[Path]:
    """The files that hold a whole model. A checkpoint with only an adapter has none."""
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        return [folder / SAFE_WEIGHTS_NAME]
    if not (folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        return []
    index = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]


def _conversions_of(model: transformers.PreTrainedModel) -> list[Any]:
    """The conversions that `save_pretrained` reverts: those used in loading, or the class's."""
    used_in_loading = getattr(model, "_weight_conversions", None)
    if used_in_loading is not None:
        return list(used_in_loading)
    return [
        conversion
        for conversion in get_model_conversion_mapping(model, add_legacy=False)
        if not isinstance(conversion, core_model_loading.PrefixChange)
    ]
