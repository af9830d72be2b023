"""Layers whose result depends on which rank computes a leaf."""

from collections import defaultdict

import torch

from distinit import _log


class LayerWarnings:
    """Warns once of each problem, also in a layer that is added or set to training later."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._seen: list[tuple[int, bool]] = []
        self._reported: set[str] = set()

    def warn(self) -> None:
        layers = [(id(layer), layer.training) for layer in self._module.modules()]
        if layers == self._seen:
            return
        self._seen = layers
        by_problem = defaultdict(list)
        for name, layer in self._module.named_modules():
            if (problem := _problem_of(layer)) and problem not in self._reported:
                by_problem[problem].append(f"{name or 'the model'!r} ({type(layer).__name__})")
        self._reported.update(by_problem)
        for problem, names in by_problem.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            _log.warn(f"the bits will depend on the number of ranks: {names[0]}{more}: {problem}")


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
        return "it normalises over the leaves that run at the same time; use GroupNorm or LayerNorm"
    if getattr(layer, "track_running_stats", False):
        return (
            "running statistics see only this rank's leaves; use GroupNorm, LayerNorm or"
            " track_running_stats=False, or freeze the layer with eval()"
        )
    if any(name.endswith("_u") for name, _ in layer.named_buffers(recurse=False)):
        return "spectral normalisation iterates once for each leaf of this rank"
    return None
