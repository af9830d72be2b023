"""Shards Trainer's model with FSDP2, as `fsdp=True` and `fsdp_config` ask.

The stock Trainer is not told of FSDP, since it would take over the sums and the checkpoints.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from accelerate.utils import (
    FullyShardedDataParallelPlugin,
    parse_flag_from_env,
    patch_environment,
)

from distinit._core import Context
from distinit._patching import replaced
from distinit.accelerate._sharding import Sharder, refusal_of_fsdp1
from distinit.torch._sharding import units, whole_state
from distinit.torch._training import unsupported


class Sharding:
    """Shards one Trainer's model at its first use, unless the script has done so itself."""

    def __init__(self, trainer: transformers.Trainer, dist: Context) -> None:
        self._trainer = trainer
        self.sharder = Sharder(dist, _plugin_for(trainer.args), trainer.args.mixed_precision)

    @property
    def is_wanted(self) -> bool:
        # With `model_init`, the constructor asks before there is a model.
        return self.sharder.applies_to(self._trainer.model)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """For the stock constructor, which must not move the whole model to the GPU either."""
        if not self.is_wanted:
            yield
            return
        hidden = {"fsdp": None, "fsdp_plugin_args": None, "place_model_on_device": False}
        with replaced(self._trainer.args, **hidden), patch_environment(ACCELERATE_USE_FSDP="false"):
            yield

    def apply(self) -> None:
        """Collective. Afterwards the model is sharded if it should be, and idle ranks serve it."""
        if not self.is_wanted:
            return
        trainer = self._trainer
        if trainer.args.save_on_each_node:
            raise unsupported(
                "save_on_each_node with FSDP2", "save in a folder that all hosts share"
            )
        trainer.accelerator.device_placement = False
        # For a model with replicated parameters too, Trainer would compute a norm of its own.
        trainer._mixed_mesh_grads = False
        self.sharder.shard(trainer.model)

    def create_optimizer(self, create: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Wraps Trainer's method. The script may have chosen the parameters before sharding."""
        result = create(*arguments, **options)
        self.sharder.redirect(self._trainer.optimizer)
        return result

    @contextlib.contextmanager
    def saving_whole_model(self, *, is_checkpoint: bool) -> Iterator[None]:
        """Collective. Within the block, Trainer's `save_model` writes an ordinary model."""
        trainer = self._trainer
        if not units.is_sharded(trainer.model):
            yield
            return
        save: Callable[..., None] = lambda *_, **__: None  # noqa: E731
        plugin = self.sharder.plugin
        kind = plugin.state_dict_type.name if plugin else "FULL_STATE_DICT"
        if kind == "FULL_STATE_DICT" or not is_checkpoint:
            units.reshard(trainer.model)
            state = whole_state.gathered(
                trainer.model.state_dict(), is_kept=trainer.args.should_save
            )
            save = functools.partial(trainer._save, state_dict=state)
        with replaced(trainer, _save=save):
            yield


def _plugin_for(args: transformers.TrainingArguments) -> FullyShardedDataParallelPlugin | None:
    """`accelerate launch --use_fsdp` passes its settings in environment variables."""
    if not (args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")):
        return None
    if args.fsdp and args.fsdp_plugin_args is None:
        raise unsupported("FSDP on XLA", "use FSDP2 on CPUs or NVIDIA GPUs")
    settings = args.fsdp_plugin_args or {}
    if settings.get("fsdp_version") == 1:
        raise refusal_of_fsdp1()
    plugin = FullyShardedDataParallelPlugin(**settings)
    if plugin.activation_checkpointing and args.activation_checkpointing:
        raise unsupported(
            "activation_checkpointing in both the arguments and fsdp_config", "set only one"
        )
    return plugin
