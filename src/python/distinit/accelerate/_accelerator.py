"""The public `Accelerator`. It leaves its work to the loop, the checkpoints and the sharder."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import (
    FullyShardedDataParallelPlugin,
    InitProcessGroupKwargs,
    parse_flag_from_env,
    patch_environment,
)

from distinit._collectives import barrier, broadcast_object
from distinit._core import Context
from distinit._patching import replaced, require_attributes
from distinit.accelerate._checkpoints import Checkpoints
from distinit.accelerate._gathering import gather_samples
from distinit.accelerate._loader import PreparedLoader
from distinit.accelerate._loop import Loop
from distinit.accelerate._sharding import Sharder
from distinit.accelerate._state import WHY_NO_SHARDING, describe_job, seen_as_job_of
from distinit.torch._dealing import effective_max_ranks
from distinit.torch._loader import StepLoader
from distinit.torch._sharding import units, whole_state
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import micro_batches_of, scripts_seed, start, unsupported


class Accelerator(accelerate.Accelerator):
    """`accelerate.Accelerator`, with the same bits on any number of ranks.

    A step is `micro_batches` batches of a prepared loader, which the ranks share. The default is
    `gradient_accumulation_steps`, which then counts the batches of all ranks together. `max_ranks`
    is that of `distinit.torch.GradientSum`. The other arguments are Accelerate's.
    """

    def __init__(
        self,
        *arguments: Any,
        micro_batches: int | None = None,
        max_ranks: int | None = None,
        **options: Any,
    ) -> None:
        stock = super().__init__
        options = inspect.signature(stock).bind(*arguments, **options).arguments
        self._dist = dist = _start_for(options)
        _refuse_other_parallelism(options)
        if dist.options["spot_check"] != "off":
            raise unsupported("spot_check under Accelerate", "the loop cannot repeat an iteration")
        describe_job(dist, uses_cpu=options.get("cpu", False))
        plugin = options.pop("fsdp_plugin", None)
        if plugin is None and parse_flag_from_env("ACCELERATE_USE_FSDP"):
            plugin = FullyShardedDataParallelPlugin()
        with seen_as_job_of(1), patch_environment(ACCELERATE_USE_FSDP="false"):
            stock(**options)
        require_attributes(self, "_models", "_optimizers", "_dataloaders")
        self._refuse_other_steps()

        count = micro_batches_of(micro_batches, self.gradient_accumulation_steps)
        # `backward` divides the loss by this. A scheduler must not count this rank's iterations.
        self.gradient_state.plugin_kwargs.update(num_steps=count, adjust_scheduler=False)
        self._loop = Loop(self, dist, count, effective_max_ranks(max_ranks, count))
        self._checkpoints = Checkpoints(self, dist, self._loop)
        self._sharder = Sharder(dist, plugin, self.mixed_precision)
        self._seed: int | None = None

    @property
    def step_loss(self) -> float | None:
        """The mean loss of the latest step's micro-batches, on all ranks together.

        It has the same bits on any number of ranks, so log this. It is None before the first step.
        """
        return self._loop.step_loss

    # Preparing

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        with seen_as_job_of(1):
            prepared = super().prepare(*objects, device_placement=device_placement)
        for optimizer in self._optimizers:
            self._sharder.redirect(optimizer.optimizer)
        return prepared

    def prepare_model(
        self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        is_sharded = self._sharder.applies_to(model)
        if is_sharded:
            self._sharder.shard(model)
        with seen_as_job_of(1):
            placement = False if is_sharded else device_placement
            prepared = super().prepare_model(model, placement, evaluation_mode)
        broadcast_parameters(self._dist, model)
        self._checkpoints.note_models()
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, AcceleratedOptimizer):
            self._sharder.redirect(optimizer)
            placement = self.device_placement if device_placement is None else device_placement
            placement = placement and not self._loop.is_sharded and self._sharder.plugin is None
            optimizer = _Optimizer(self._loop, optimizer, placement, self.scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        # Without this, it would advance once for each rank in every step.
        prepared.split_batches = True
        return prepared

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, *_: Any, **__: Any
    ) -> PreparedLoader:
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        loop = self._loop
        # A pass over a loader reseeds the generators, so the script's seed is remembered.
        given = self.dataloader_config.data_seed
        seed = broadcast_object(
            self._dist, scripts_seed() if given is None else given, name="the seed of a loader"
        )
        self._seed = self._seed if seed is None else seed
        steps = StepLoader(
            self._dist, data_loader, loop.micro_batches, seed=self._seed, max_ranks=loop.max_ranks
        )
        is_placed = self.device_placement if device_placement is None else device_placement
        prepared = PreparedLoader(steps, loop.iterate, self.device if is_placed else None)
        self._dataloaders.append(prepared)
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> PreparedLoader:
        return self.prepare_data_loader(dataloader).skip(num_batches)

    # Training

    @contextlib.contextmanager
    def accumulate(self, *_models: Any) -> Iterator[None]:
        self._loop.begin_micro_batch()
        try:
            yield
        except BaseException:
            self._loop.abandon_step()
            raise

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        self._loop.backward(loss, functools.partial(super().backward, loss, **options))

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if not self._loop.is_step_open:
            super().unscale_gradients(optimizer)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        # Until the step's last iteration, this rank has no gradient that could be clipped.
        if self._loop.is_step_open:
            return torch.full((), math.nan, device=self.device)
        self.unscale_gradients()
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        if not self._loop.is_step_open:
            super().clip_grad_value_(parameters, clip_value)

    # Gathering

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        current = self._loop.pass_to_gather(is_for_metrics=True)
        if current is None:
            return super().gather_for_metrics(input_data, use_gather_object)
        return gather_samples(self._dist, current, input_data, self.device, use_gather_object)

    def gather(self, tensor: Any) -> Any:
        current = self._loop.pass_to_gather(is_for_metrics=False)
        if current is None:
            return super().gather(tensor)
        return gather_samples(self._dist, current, tensor, self.device, as_objects=False)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        self._loop.check_collective_of_all_ranks("reduce")
        return super().reduce(tensor, reduction, scale)

    def check_trigger(self) -> bool:
        # Its flag is no total of samples, so dummy passes cannot distort it.
        with replaced(self, reduce=super().reduce):
            return bool(super().check_trigger())

    def wait_for_everyone(self) -> None:
        # On distinit's own group, a rank that is in another collective is reported at once.
        barrier(self._dist, name="wait_for_everyone")

    # Saving

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        units.reshard(model)
        state = super().get_state_dict(model, unwrap)
        if units.is_sharded(model):
            return whole_state.gathered(state, is_kept=self.is_main_process)
        return state

    def save_state(self, output_dir: Any = None, *arguments: Any, **options: Any) -> Path:
        stock = super().save_state
        return self._checkpoints.save(output_dir, lambda path: stock(path, *arguments, **options))

    def load_state(self, input_dir: Any = None, *arguments: Any, **options: Any) -> None:
        stock = super().load_state
        self._checkpoints.load(input_dir, lambda path: stock(path, *arguments, **options))

    def _refuse_other_steps(self) -> None:
        if self.split_batches:
            raise unsupported(
                "split_batches",
                "ranks share whole micro-batches; lower the batch size and raise micro_batches",
            )
        if not self.gradient_state.sync_with_dataloader:
            raise unsupported(
                "sync_with_dataloader=False", "a step always ends with its epoch; leave it on"
            )


class _Optimizer(AcceleratedOptimizer):
    """Tells the loop when the script has applied a step's gradients, or has dropped them."""

    def __init__(self, loop: Loop, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loop = loop
        self._is_accelerate_prepared = True

    def step(self, closure: Any = None) -> None:
        self._loop.has_unused_gradients = False
        super().step(closure)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self._loop.is_step_open:
            self._loop.has_unused_gradients = False
            super().zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_loop"}

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """A copy belongs to no loop, so it is of Accelerate's own class."""
        return object.__new__, (AcceleratedOptimizer,), self.__getstate__()


def _start_for(options: dict[str, Any]) -> Context:
    handlers = options.get("kwargs_handlers") or ()
    timeouts = (item.timeout for item in handlers if isinstance(item, InitProcessGroupKwargs))
    # Most scripts set their seed only later. The loaders read it when they are prepared.
    return start(None if os.environ.get("DISTINIT_SEED") else 0, next(timeouts, None))


def _refuse_other_parallelism(options: dict[str, Any]) -> None:
    for feature, variable, *arguments in (
        ("DeepSpeed", "DEEPSPEED", "deepspeed_plugin", "deepspeed_plugins"),
        ("Megatron-LM", "MEGATRON_LM", "megatron_lm_plugin"),
        ("parallelism_config", "PARALLELISM_CONFIG", "parallelism_config", "torch_tp_plugin"),
    ):
        if parse_flag_from_env(f"ACCELERATE_USE_{variable}") or any(map(options.get, arguments)):
            raise unsupported(feature, f"{WHY_NO_SHARDING}, by fsdp_plugin")
