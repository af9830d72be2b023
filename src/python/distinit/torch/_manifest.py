"""The manifest of a checkpoint: the settings that made it, which a resumed run must keep.

The C++ library lists the job's settings and compares two manifests. This file adds the settings of
the training.
"""

import importlib.metadata
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from distinit import _core, _log
from distinit._audit import fingerprint
from distinit._collectives import on_rank_zero
from distinit._core import Group
from distinit._errors import bad_input, printable
from distinit.torch._loader import StepLoader
from distinit.torch._reading import batch_size_of
from distinit.torch._sharding import units

# The keys that an adapter adds to the loader's state in a checkpoint.
MANIFEST, FINGERPRINTS = "manifest", "fingerprints"


def settings_of(
    steps: StepLoader, module: torch.nn.Module, framework: str, options: Mapping[str, object]
) -> dict[str, str]:
    """The manifest's entries. `options` are the arguments of `framework` that affect the bits."""
    values = {
        name: value.value if isinstance(value, Enum) else value for name, value in options.items()
    }
    of_framework = _as_text({framework: importlib.metadata.version(framework), **values})
    return settings_of_job(steps._group, module) | settings_of_loader(steps) | of_framework


def settings_of_job(group: Group, module: torch.nn.Module) -> dict[str, str]:
    # FSDP2 may keep its shards in host memory, and still compute on the GPU.
    devices = [unit.device for unit in units.fsdp_groups_in(module).values()]
    devices += [parameter.device for parameter in module.parameters()]
    is_on_gpu = any(device.type == "cuda" for device in devices)
    of_python = {
        "sharding": units.describe_wrapping(module),
        "torch": torch.__version__,
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "unset"),
    }
    return _as_text(_core.manifest_of_job(group, torch.get_num_threads(), is_on_gpu) | of_python)


def settings_of_loader(steps: StepLoader) -> dict[str, str]:
    entries = {
        "seed": steps._seed,
        "micro_batches": steps.micro_batches,
        "max_ranks": steps.max_ranks,
        "batch_size": batch_size_of(steps.loader),
    }
    return _as_text(entries)


def describe_checkpoint(
    settings: Mapping[str, str], fingerprints: dict[str, str]
) -> dict[str, Any]:
    """The manifest, and the `fingerprints` of the model's tensors."""
    weights = fingerprint(list(fingerprints.values()))
    return {MANIFEST: {**settings, "weights": weights}, FINGERPRINTS: fingerprints}


def require_same_settings(
    group: Group, saved: Mapping[str, Any], settings: Mapping[str, str], checkpoint: str
) -> None:
    """Collective. Refuses settings that differ from the manifest in `saved`.

    `saved` is what an adapter has added to the checkpoint, whose path is `checkpoint`.
    """

    def compare() -> None:
        # The checkpoints of release 0.2 have no manifest.
        if MANIFEST in saved:
            manifest = _as_text(saved[MANIFEST])
            with _log.warnings_deferred():
                _core.require_same_settings(group, manifest, settings, printable(checkpoint))

    on_rank_zero(group, compare, name="the check of the checkpoint's manifest")


def require_readable(saved: Mapping[str, Any], checkpoint: str, *other_keys: str) -> None:
    """Raises if one of our keys, or of the adapter's `other_keys`, holds no dictionary."""
    for key in (MANIFEST, FINGERPRINTS, *other_keys):
        if not isinstance(saved.get(key, {}), Mapping):
            raise bad_input(
                f"the checkpoint {checkpoint!r} is damaged: its {key!r} is {saved[key]!r:.100};"
                " resume from another checkpoint"
            )


def _as_text(entries: Mapping[str, object]) -> dict[str, str]:
    return {printable(str(name)): printable(str(value)) for name, value in entries.items()}
