"""Shards Trainer's model with FSDP2, as `fsdp=True` and `fsdp_config` ask.

Accelerate would do so only on GPUs, and would then take over the sums and the checkpoints. So the
stock Trainer is not told of FSDP. Accelerate's plug-in only reads the settings here.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import (
    FullyShardedDataParallelPlugin,
    parse_flag_from_env,
    patch_environment,
)
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from accelerate.utils.other import get_module_children_bottom_up
from torch.utils.weak import WeakIdKeyDictionary

from distinit import _shards
from distinit._core import Context
from distinit._patching import replaced
from distinit._sharing import errors_shared
from distinit.torch._sharding import units, whole_state
from distinit.torch._sharding.exchange import exchange_of, serving
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import unsupported

_COMPUTE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Sharding:
    """Shards one Trainer's model at its first use, unless the script has done so itself."""

    def __init__(self, trainer: transformers.Trainer, dist: Context) -> None:
        self._trainer = trainer
        self._dist = dist
        self._plugin = _plugin_for(trainer.args)
        # The name of each parameter that sharding has replaced, for as long as the script holds it.
        self._replaced = WeakIdKeyDictionary()

    @property
    def is_wanted(self) -> bool:
        # With `model_init`, the constructor asks before there is a model.
        model = self._trainer.model
        return self._plugin is not None or (model is not None and units.is_sharded(model))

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
        trainer, model = self._trainer, self._trainer.model
        if trainer.args.save_on_each_node:
            raise unsupported(
                "save_on_each_node with FSDP2", "save in a folder that all hosts share"
            )
        trainer.accelerator.device_placement = False
        # For a model with replicated parameters too, Trainer would compute a norm of its own.
        trainer._mixed_mesh_grads = False
        if not units.is_sharded(model):
            self._shard(model)
        if hasattr(model, "generate") and "generate" not in vars(model):
            _prepare_generation(self._dist, model)
        units.reshard(model)
        with errors_shared(self._dist):
            exchange_of(self._dist).attach(model)

    def create_optimizer(self, create: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Wraps Trainer's method. The script may have chosen the parameters before sharding."""
        result = create(*arguments, **options)
        optimizer, current = self._trainer.optimizer, dict(self._trainer.model.named_parameters())
        for settings in optimizer.param_groups if len(self._replaced) else ():
            for index, old in enumerate(settings["params"]):
                if old in self._replaced:
                    settings["params"][index] = new = current[self._replaced[old]]
                    if old in optimizer.state:
                        optimizer.state[new] = optimizer.state.pop(old)
            whole_state.split_optimizer_state(optimizer)
        return result

    @contextlib.contextmanager
    def saving_whole_model(self, *, is_checkpoint: bool) -> Iterator[None]:
        """Collective. Within the block, Trainer's `save_model` writes an ordinary model."""
        trainer = self._trainer
        if not units.is_sharded(trainer.model):
            yield
            return
        save: Callable[..., None] = lambda *_, **__: None  # noqa: E731
        kind = self._plugin.state_dict_type.name if self._plugin else "FULL_STATE_DICT"
        if kind == "FULL_STATE_DICT" or not is_checkpoint:
            units.reshard(trainer.model)
            state = whole_state.gathered(
                trainer.model.state_dict(), is_kept=trainer.args.should_save
            )
            save = functools.partial(trainer._save, state_dict=state)
        with replaced(trainer, _save=save):
            yield

    def _shard(self, model: torch.nn.Module) -> None:
        # These imports are slow, and most scripts do not need them.
        from torch.distributed._composable import checkpoint
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy, fully_shard

        plugin, args = self._plugin, self._trainer.args
        assert plugin is not None
        compute_type = _COMPUTE_TYPES.get(args.mixed_precision)
        options = {
            "mesh": init_device_mesh(args.device.type, (self._dist.size,)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=compute_type),
            # Without a GPU the shards are in host memory already, and cannot be pinned.
            "offload_policy": (args.device.type != "cpu" and plugin.cpu_offload) or OffloadPolicy(),
        }
        with errors_shared(self._dist):
            layers = _layers_to_wrap(plugin, model)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        for layer in [*layers, model]:
            self._take_values_of_rank_zero(layer, in_float32=compute_type is not None)
            for parameter in layer.parameters():
                if not _shards.is_sharded(parameter):
                    self._replaced[parameter] = names[id(parameter)]
            if layer is model:
                # FSDP2's default keeps the root gathered, since the backward pass begins with it.
                fully_shard(model, **options)
                continue
            if plugin.activation_checkpointing:
                checkpoint(layer)
            fully_shard(layer, reshard_after_forward=plugin.reshard_after_forward, **options)

    def _take_values_of_rank_zero(self, layer: torch.nn.Module, *, in_float32: bool) -> None:
        """With `cpu_ram_efficient_loading`, the other ranks' tensors are on the meta device."""
        for tensor in (*layer.parameters(), *layer.buffers()):
            if _shards.is_sharded(tensor):
                continue
            if tensor.is_meta and self._dist.rank != 0:
                memory = torch.empty_like(tensor, device="cpu")
                if isinstance(tensor, torch.nn.Parameter):
                    memory = torch.nn.Parameter(memory, tensor.requires_grad)
                torch.utils.swap_tensors(tensor, memory)
            # Under mixed precision, the optimizer works on float32, as it does under Accelerate.
            if in_float32 and tensor.requires_grad:
                tensor.data = tensor.data.float()
        broadcast_parameters(self._dist, layer)


def _plugin_for(args: transformers.TrainingArguments) -> FullyShardedDataParallelPlugin | None:
    """`accelerate launch --use_fsdp` passes its settings in environment variables."""
    if not (args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")):
        return None
    if args.fsdp and args.fsdp_plugin_args is None:
        raise unsupported("FSDP on XLA", "use FSDP2 on CPUs or NVIDIA GPUs")
    settings = args.fsdp_plugin_args or {}
    plugin = (
        None if settings.get("fsdp_version") == 1 else FullyShardedDataParallelPlugin(**settings)
    )
    if plugin is None or plugin.fsdp_version != 2:
        raise unsupported(
            "FSDP1", "it adds the gradients in an order of its own; set the version to 2, for FSDP2"
        )
    if plugin.ignored_modules or plugin.activation_checkpointing_offload:
        raise unsupported(
            "FSDP's ignored_modules or activation_checkpointing_offload",
            "apply fully_shard yourself, and pass that model",
        )
    if plugin.activation_checkpointing and args.activation_checkpointing:
        raise unsupported(
            "activation_checkpointing in both the arguments and fsdp_config", "set only one"
        )
    return plugin


def _layers_to_wrap(plugin: Any, model: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers that the wrapping policy chooses, inner ones first and without the model."""
    is_chosen = fsdp2_prepare_auto_wrap_policy(plugin, model)
    layers = dict.fromkeys(get_module_children_bottom_up(model)[:-1])
    return [layer for layer in layers if is_chosen and is_chosen(layer)]


def _prepare_generation(dist: Context, model: Any) -> None:
    """Lets `generate` gather the root's parameters, and end on each rank when its own text has."""
    torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")
    stock = model.generate

    @functools.wraps(stock)
    def generate(*arguments: Any, **options: Any) -> Any:
        with serving(dist):
            return stock(*arguments, **options | {"synced_gpus": False})

    model.generate = generate
