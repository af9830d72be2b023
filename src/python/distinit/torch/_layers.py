"""Layers whose result depends on which rank computes a leaf."""

import sys
from collections import defaultdict
from collections.abc import Iterable

import torch

from distinit import _log
from distinit.torch._running_stats import has_running_stats


class LayerWarnings:
    """Warns once of each problem, also in a layer that is added or set to training later."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._seen: list[tuple[int, bool]] = []
        self._reported: set[str] = set()
        self._buffers: list[tuple[str, torch.nn.Module, str, torch.Tensor, int]] = []

    def before_step(self) -> None:
        layers = dict(self._module.named_modules())
        self._buffers = [
            (path, layer, name, buffer, buffer._version)
            for path, layer in layers.items()
            for name, buffer in layer._buffers.items()
            # The others are caches, by convention.
            if buffer is not None
            and (name not in layer._non_persistent_buffers_set or _has_dynamic_rope(layer))
            and not (buffer.is_inference() or torch.nn.parameter.is_lazy(buffer))
        ]
        modes = [(id(layer), layer.training) for layer in layers.values()]
        if modes != self._seen:
            self._seen = modes
            self._warn((path, layer, _problem_of(layer)) for path, layer in layers.items())

    def after_step(self) -> None:
        changed = {
            path: layer
            for path, layer, name, buffer, version in self._buffers
            if (layer._buffers.get(name) is not buffer or buffer._version != version)
            and not (has_running_stats(layer) or _problem_of(layer))
        }
        self._buffers = []
        problem = "it changes a buffer, which sees only this rank's leaves; keep it fixed"
        self._warn((path, layer, problem) for path, layer in changed.items())
        if _has_recompiled_for_new_shapes():
            problem = (
                "torch.compile has met a second shape, and picks kernels by those that this rank"
                " has seen; pad to one shape, or pass dynamic=False"
            )
            self._warn([("", self._module, problem)])

    def _warn(self, findings: Iterable[tuple[str, torch.nn.Module, str | None]]) -> None:
        by_problem = defaultdict(list)
        for path, layer, problem in findings:
            if problem and problem not in self._reported:
                by_problem[problem].append(f"{path or 'the model'!r} ({type(layer).__name__})")
        self._reported.update(by_problem)
        for problem, names in by_problem.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            _log.warn(f"the bits will depend on the number of ranks: {names[0]}{more}: {problem}")


def _has_recompiled_for_new_shapes() -> bool:
    """Dynamo notes each size that it has seen change, and makes it dynamic."""
    notes = sys.modules.get("torch._dynamo.pgo")
    return any(
        isinstance(entry.size, tuple) and not all(isinstance(size, int) for size in entry.size)
        for code in (getattr(notes, "_CODE_STATE", None) or {}).values()
        for entry in code.automatic_dynamic.values()
    )


def _has_dynamic_rope(layer: torch.nn.Module) -> bool:
    """Its frequencies follow the longest sequence so far."""
    return "dynamic" in str(vars(layer).get("rope_type", ""))


def _problem_of(layer: torch.nn.Module) -> str | None:
    if isinstance(layer, torch.nn.parallel.DistributedDataParallel):
        return "it averages the gradients in an order of its own; pass the module that it wraps"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rescales the rows that this rank looks up; rescale after the step instead"
    if getattr(layer, "observer_enabled", False):
        return "it observes only this rank's leaves; disable the observer"
    if not layer.training:
        return None
    if isinstance(layer, torch.nn.SyncBatchNorm):
        return "it normalises over the leaves that run at the same time; use BatchNorm or GroupNorm"
    if getattr(layer, "track_running_stats", False) and not has_running_stats(layer):
        return (
            "running statistics see only this rank's leaves; use GroupNorm, LayerNorm or"
            " track_running_stats=False, or freeze the layer with eval()"
        )
    if any(name.endswith("_u") for name, _ in layer.named_buffers(recurse=False)):
        return "spectral normalisation iterates once for each leaf of this rank"
    return None
