"""The settings that a checkpoint was made with, and that a resumed run must keep."""

from collections.abc import Mapping
from typing import Any

from distinit import _strict
from distinit._core import Group
from distinit._errors import bad_input
from distinit.torch._loader import StepLoader
from distinit.torch._reading import batch_size_of

KEY = "manifest"
_VERSION = 1


def manifest_of(steps: StepLoader) -> dict[str, Any]:
    return {"version": _VERSION, "batch_size": batch_size_of(steps.loader)}


def require_same_settings(group: Group, saved: Mapping[str, Any], steps: StepLoader) -> None:
    """`saved` is what an adapter has added to a checkpoint. Those of 0.2 have no manifest."""
    manifest = saved.get(KEY)
    if manifest is None:
        return
    if not isinstance(manifest, Mapping) or manifest.get("version") != _VERSION:
        raise bad_input(
            f"the checkpoint has the manifest {manifest!r:.200}, and this release reads version"
            f" {_VERSION}; upgrade distinit"
        )
    before, now = manifest.get("batch_size"), batch_size_of(steps.loader)
    if before != now:
        _strict.refuse(
            group,
            f"the checkpoint was made with a batch_size of {before} for each micro-batch, and this"
            f" run has {now}; keep the size. To split a global batch, divide it by micro_batches"
            " and not by the number of ranks",
        )
