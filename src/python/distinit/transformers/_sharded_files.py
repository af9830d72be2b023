"""The two folders that hold a sharded model and its optimizer in one of Trainer's checkpoints.

They have the names that Accelerate gives them, so that `accelerate merge-weights` reads the first.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, _is_peft_model

from distinit._core import Context
from distinit.torch._sharding import storage, units
from distinit.torch._unsaved_state import Baseline

MODEL_FOLDER, OPTIMIZER_FOLDER = "pytorch_model_fsdp_0", "optimizer_0"


def files_of_other_format(trainer: Trainer) -> tuple[str, ...]:
    """Patterns for what an older checkpoint of the same step may have, if it was not like ours."""
    if units.is_sharded(trainer.model):
        return OPTIMIZER_NAME, "model*.safetensors*", "adapter_model.safetensors"
    return MODEL_FOLDER, OPTIMIZER_FOLDER


def files_in(folder: Path) -> list[Path]:
    return [file for name in (MODEL_FOLDER, OPTIMIZER_FOLDER) for file in (folder / name).glob("*")]


def save(
    dist: Context, trainer: Trainer, baseline: Baseline, sharded: Mapping[str, str], folder: Path
) -> None:
    """Collective. `sharded` are the fingerprints of the sharded parameters."""
    state = trainer.model.state_dict()
    if _is_peft_model(trainer.model):
        # As in any checkpoint of an adapter, the script loads the base model itself.
        for name, parameter in trainer.model.named_parameters(remove_duplicate=False):
            is_unchanged = name in sharded and baseline.is_as_built(name, sharded[name])
            if is_unchanged and not parameter.requires_grad:
                state.pop(name, None)
    storage.save(dist, {"model": state}, folder / MODEL_FOLDER)
    if not trainer.args.save_only_model:
        storage.save(dist, {"optimizer": trainer.optimizer.state_dict()}, folder / OPTIMIZER_FOLDER)


def save_scheduler(trainer: Trainer, folder: str) -> None:
    if trainer.args.should_save:
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(trainer.lr_scheduler.state_dict(), Path(folder, SCHEDULER_NAME))


def load_model(dist: Context, trainer: Trainer, folder: Path) -> None:
    """Collective. The fingerprints show afterwards whether any tensor was missing."""
    state = storage.load(dist, folder / MODEL_FOLDER, trainer.model)
    trainer.model.load_state_dict(state["model"], strict=False)


def load_optimizer_and_scheduler(dist: Context, trainer: Trainer, folder: Path) -> None:
    """Collective."""
    state = storage.load(dist, folder / OPTIMIZER_FOLDER, trainer.model)
    trainer.optimizer.load_state_dict(state["optimizer"])
    trainer.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))
