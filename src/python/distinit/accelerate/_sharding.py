"""Shards models with FSDP2, as Accelerate's plug-in asks.

Accelerate would do so only on GPUs, and would then take over the sums and the checkpoints. So it is
not told of FSDP, and its plug-in only supplies the settings.
"""

import functools
from typing import Any

import torch
from accelerate.state import PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from accelerate.utils.other import get_module_children_bottom_up
from torch.utils.weak import WeakIdKeyDictionary

from distinit import _shards
from distinit._core import Context
from distinit._errors import Error
from distinit._sharing import errors_shared
from distinit.torch._sharding import units, whole_state
from distinit.torch._sharding.exchange import exchange_of, serving
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import unsupported

_COMPUTE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Sharder:
    """Shards models by one plug-in's settings, and makes optimizers follow."""

    def __init__(
        self, dist: Context, plugin: FullyShardedDataParallelPlugin | None, mixed_precision: str
    ) -> None:
        if plugin is not None and plugin.fsdp_version != 2:
            raise refusal_of_fsdp1()
        if plugin is not None and (
            plugin.ignored_modules or plugin.activation_checkpointing_offload
        ):
            raise unsupported(
                "FSDP's ignored_modules or activation_checkpointing_offload",
                "apply fully_shard yourself, and pass that model",
            )
        self.plugin = plugin
        self._dist = dist
        self._compute_type = _COMPUTE_TYPES.get(mixed_precision)
        # The successor of each parameter that sharding has replaced, while the script holds it.
        self._successors = WeakIdKeyDictionary()

    def applies_to(self, model: torch.nn.Module | None) -> bool:
        return self.plugin is not None or (model is not None and units.is_sharded(model))

    def shard(self, model: torch.nn.Module) -> None:
        """Collective. Shards the model unless the script has, and lets idle ranks serve it."""
        if not units.is_sharded(model):
            before = dict(model.named_parameters())
            self._wrap(model)
            for name, parameter in model.named_parameters():
                if parameter is not before[name]:
                    self._successors[before[name]] = parameter
        if hasattr(model, "generate") and "generate" not in vars(model):
            _prepare_generation(self._dist, model)
        units.reshard(model)
        with errors_shared(self._dist):
            exchange_of(self._dist).attach(model)

    def redirect(self, optimizer: torch.optim.Optimizer) -> None:
        """Gives an optimizer the sharded parameters, if it was made before the sharding."""
        for settings in optimizer.param_groups if len(self._successors) else ():
            for index, old in enumerate(settings["params"]):
                if old in self._successors:
                    settings["params"][index] = new = self._successors[old]
                    if old in optimizer.state:
                        optimizer.state[new] = optimizer.state.pop(old)
            whole_state.split_optimizer_state(optimizer)

    def _wrap(self, model: torch.nn.Module) -> None:
        # These imports are slow, and most scripts do not need them.
        from torch.distributed._composable import checkpoint
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy, fully_shard

        plugin, device_type = self.plugin, PartialState().device.type
        assert plugin is not None
        policy = plugin.mixed_precision_policy
        compute_type = getattr(policy, "param_dtype", None) or self._compute_type
        options = {
            "mesh": init_device_mesh(device_type, (self._dist.size,)),
            "mp_policy": policy or MixedPrecisionPolicy(param_dtype=compute_type),
            # Without a GPU the shards are in host memory already, and cannot be pinned.
            "offload_policy": (device_type != "cpu" and plugin.cpu_offload) or OffloadPolicy(),
        }
        with errors_shared(self._dist):
            layers = _layers_to_wrap(plugin, model)
        for layer in [*layers, model]:
            self._take_values_of_rank_zero(layer, in_float32=compute_type is not None)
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


def refusal_of_fsdp1() -> Error:
    return unsupported(
        "FSDP1", "it adds the gradients in an order of its own; set the version to 2, for FSDP2"
    )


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
