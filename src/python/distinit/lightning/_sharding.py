"""What the strategy does for a module that shards itself with FSDP2, in `configure_model`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module

from distinit import _atomic_files, _tensors
from distinit._collectives import broadcast, broadcast_object, on_rank_zero
from distinit._core import Context
from distinit._errors import bad_input
from distinit._sharing import errors_shared
from distinit.torch._sharding import storage, units
from distinit.torch._sharding.exchange import exchange_of
from distinit.torch._training import unsupported

# A checkpoint is a folder with this one entry, so that a new one replaces an old one whole.
_SHARDS = "shards"


@contextlib.contextmanager
def configuring(dist: Context, module: Any, device: torch.device) -> Iterator[None]:
    """Collective. Surrounds `configure_model`, after which each rank has only its own shards."""
    from torch.distributed.device_mesh import init_device_mesh

    names = ("data_parallel",)
    module._device_mesh = init_device_mesh(device.type, (dist.size,), mesh_dim_names=names)
    units.reshard(module)
    for name, parameter in module.named_parameters():
        if _tensors.problem_with(parameter) is None:
            broadcast(dist, parameter, name=name)
    yield
    # This calls `reset_parameters` on a module that was made on the meta device.
    _materialize_distributed_module(module, device)


def prepare(dist: Context, module: torch.nn.Module, *, is_asked_for: bool) -> None:
    """Collective. Checks the module against the option `sharded`, and attaches its units."""
    with errors_shared(dist):
        if is_asked_for and not units.is_sharded(module):
            raise bad_input(
                "the strategy has sharded=True, but no layer is sharded; call FSDP2's fully_shard"
                " in the module's configure_model"
            )
        if units.is_sharded(module) and not is_asked_for:
            raise bad_input("FSDP2 has sharded the module; pass sharded=True to the strategy")
        if is_asked_for:
            exchange_of(dist).attach(module)
            units.reshard(module)


def save(dist: Context, checkpoint: dict[str, Any], path: Any) -> None:
    """Collective. Writes a folder at rank 0's `path`, which is complete or absent after a kill."""
    if "://" in (path := broadcast_object(dist, str(path), name="a sharded checkpoint")):
        raise unsupported(
            f"a sharded checkpoint at {path!r}", "save it in a folder that all hosts share"
        )
    destination = Path(path)
    with contextlib.ExitStack() as cleanup:
        staged: list[_atomic_files.StagedFolder] = []

        def stage() -> None:
            staged.append(cleanup.enter_context(_atomic_files.staged_folder(destination)))

        def commit() -> None:
            if not destination.is_dir() or destination.is_symlink():
                destination.unlink(missing_ok=True)
            staged[0].commit()

        on_rank_zero(dist, stage, name="the start of a sharded checkpoint")
        storage.save(dist, checkpoint, (staged[0].path if staged else destination) / _SHARDS)
        on_rank_zero(dist, commit, name="the renaming of a sharded checkpoint")


def is_sharded_checkpoint(dist: Context, path: Any) -> bool:
    """Collective. Rank 0 decides, after it has undone a replacement that a kill has interrupted."""
    is_local = "://" not in str(path)
    if is_local and dist.rank == 0:
        _atomic_files.finish_replacements(Path(path).parent)
    return broadcast_object(dist, is_local and Path(path).is_dir(), name="checkpoint")


def load(dist: Context, path: Any, module: Any, weights_only: bool | None) -> dict[str, Any]:
    """Collective."""
    return storage.load(dist, Path(path, _SHARDS), module, weights_only=weights_only)
