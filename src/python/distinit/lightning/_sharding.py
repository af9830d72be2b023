"""What the strategy does for a module that shards itself with FSDP2, in `configure_model`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import CheckpointIO

from distinit import _atomic_files
from distinit._collectives import broadcast_object, on_every_rank, on_rank_zero
from distinit._core import Context
from distinit._errors import bad_input
from distinit._sharing import errors_shared
from distinit.lightning import _meta_device
from distinit.lightning._files import AtomicFileIO
from distinit.torch._sharding import storage, units
from distinit.torch._sharding.exchange import exchange_of
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import unsupported

# A checkpoint is a folder with this one entry, so that a new one replaces an old one whole.
SHARDS_FOLDER = "shards"


@contextlib.contextmanager
def configuring(
    dist: Context, module: Any, device: torch.device, materialized: list[str]
) -> Iterator[None]:
    """Collective. Surrounds `configure_model`, after which each rank has only its own shards.

    It sets `materialized` to the names of the tensors that were on the meta device.
    """
    from torch.distributed.device_mesh import init_device_mesh

    names = ("data_parallel",)
    module._device_mesh = init_device_mesh(device.type, (dist.size,), mesh_dim_names=names)
    _broadcast_what_has_values(dist, module)
    # Layers that are made or initialized from here on get rank 0's values too.
    for generators in (torch, torch.cuda) if device.type == "cuda" else (torch,):
        generators.set_rng_state(broadcast_object(dist, generators.get_rng_state(), name="seed"))
    yield
    materialized[:] = _meta_device.materialize(module, device)


def prepare(
    dist: Context, module: torch.nn.Module, materialized: list[str], *, is_asked_for: bool
) -> None:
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
            on_every_rank(
                dist,
                lambda: _meta_device.require_filled(module, materialized),
                name="the check of the model",
            )


def refuse_unsupported(trainer: Any, io: CheckpointIO) -> None:
    for callback in trainer.callbacks:
        if isinstance(callback, (StochasticWeightAveraging, WeightAveraging)):
            raise unsupported(
                f"{type(callback).__name__} with sharded=True",
                "it copies the model, which FSDP2 does not allow; average the checkpoints instead",
            )
    if type(io) is not AtomicFileIO:
        raise unsupported(
            f"{type(io).__name__} with sharded=True",
            "torch.distributed.checkpoint writes the shards; leave the plug-in out",
        )


def require_shared_folders(dist: Context, trainer: Any) -> None:
    """Collective."""
    folders = [
        str(callback.dirpath)
        for callback in trainer.checkpoint_callbacks
        if not getattr(callback, "save_weights_only", True)
    ]
    for folder in folders:
        storage.require_shared(dist, _local_path(dist, folder))


def save(dist: Context, checkpoint: dict[str, Any], path: Any) -> None:
    """Collective. Writes a folder at rank 0's `path`, which is complete or absent after a kill."""
    folders = [_local_path(dist, path)]
    with contextlib.ExitStack() as writing:

        def stage() -> None:
            folders[0] = writing.enter_context(_atomic_files.atomic_folder(folders[0]))

        on_rank_zero(dist, stage, name="the start of a sharded checkpoint")
        storage.save(dist, checkpoint, folders[0] / SHARDS_FOLDER)
        on_rank_zero(dist, writing.close, name="the renaming of a sharded checkpoint")


def is_sharded_checkpoint(dist: Context, path: Any) -> bool:
    """Collective. Rank 0 decides, after it has undone a replacement that a kill has interrupted."""
    if dist.rank == 0:
        _atomic_files.finish_replacements(Path(path).parent)
    return broadcast_object(
        dist, storage.holds_shards(Path(path, SHARDS_FOLDER)), name="checkpoint"
    )


def load(dist: Context, path: Any, module: Any, weights_only: bool | None) -> dict[str, Any]:
    """Collective."""
    return storage.load(dist, Path(path, SHARDS_FOLDER), module, weights_only=weights_only)


def _broadcast_what_has_values(dist: Context, module: torch.nn.Module) -> None:
    if not _meta_device.holds_meta_tensors(module):
        broadcast_parameters(dist, module)
        return
    for layer in module.children():
        _broadcast_what_has_values(dist, layer)


def _local_path(dist: Context, path: Any) -> Path:
    """Collective. Rank 0's path counts."""
    if "://" in (path := broadcast_object(dist, str(path), name="a sharded checkpoint")):
        raise unsupported(
            f"a sharded checkpoint in {path!r}", "save it in a folder that all hosts share"
        )
    return Path(path)
