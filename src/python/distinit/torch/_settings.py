"""Refuses a step under settings that are known to make its bits depend on the layout or the run."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch

from distinit import _core, _frameworks, _hash_seed, _strict
from distinit._core import Context, Group
from distinit._errors import bad_input


def layers_to_check(layers: Mapping[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    """Returns those of a model's layers that make collectives which cannot be observed."""
    kinds = (_fsdp1(), torch.nn.parallel.DistributedDataParallel, torch.nn.SyncBatchNorm)
    return {path: layer for path, layer in layers.items() if isinstance(layer, kinds)}


def require_same_bits_possible(
    group: Group, layers: Mapping[str, torch.nn.Module], micro_batches: int
) -> None:
    """Checks PyTorch's switches and the `layers_to_check`, by their paths. Does not communicate."""
    dist = _core.context_of(group)
    if dist.deterministic:
        _require_deterministic_switches(group)
        _hash_seed.require_fixed(group)
    if _forbids_tf32(dist):
        _frameworks.require_no_tf32_request(dist, torch, has_forbidden_it=True)
    for path, layer in layers.items():
        if isinstance(layer, _fsdp1()):
            raise bad_input(
                f"{path or 'the model'!r} is wrapped by FSDP1, which adds the gradients in an order"
                " of its own; use FSDP2's fully_shard"
            )
        _require_fitting_layer(group, path, layer, micro_batches)


@functools.cache
def _forbids_tf32(dist: Context) -> bool:
    return dist.options["tf32"] == "off"


def _fsdp1() -> Any:
    """FSDP1's class, or no class if the program has not imported it."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())


def _require_deterministic_switches(group: Group) -> None:
    for is_undone, switch in (
        (
            not torch.are_deterministic_algorithms_enabled(),
            "torch.use_deterministic_algorithms(False)",
        ),
        (
            torch.is_deterministic_algorithms_warn_only_enabled(),
            "torch.use_deterministic_algorithms(True, warn_only=True)",
        ),
        (torch.backends.cudnn.benchmark, "torch.backends.cudnn.benchmark = True"),
        (not torch.backends.cudnn.deterministic, "torch.backends.cudnn.deterministic = False"),
    ):
        if is_undone:
            _strict.refuse(
                group,
                f"deterministic is on, but the program has set {switch}, so the results would not"
                " repeat; leave that switch alone. Lightning's Trainer sets such switches if it is"
                " given benchmark= or deterministic=",
            )


def _require_fitting_layer(
    group: Group, path: str, layer: torch.nn.Module, micro_batches: int
) -> None:
    """Checks the two layers whose collectives cannot be observed.

    DDP makes its collectives in C++, and SyncBatchNorm leaves them out on a single rank.
    """
    title = f"{path or 'the model'!r} ({type(layer).__name__})"
    if not isinstance(layer, torch.nn.SyncBatchNorm):
        _strict.refuse(
            group,
            f"{title} averages the gradients in an order of its own; pass the module that it wraps",
        )
    elif layer.training and micro_batches != group.size:
        _strict.refuse(
            group,
            f"{title} normalises over the micro-batches that run at the same time, so every rank"
            f" must have exactly one. Start {micro_batches} ranks and not {group.size}, which may"
            " share GPUs with gpu_overflow=share, or use plain BatchNorm",
            topic="SyncBatchNorm",
        )
