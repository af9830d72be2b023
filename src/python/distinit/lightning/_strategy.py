"""The Lightning strategy, which connects the other files of this package to Lightning's hooks.

It derives from `DDPStrategy`, so that Lightning treats the job as distributed, but it does not wrap
the model in DDP.
"""

import contextlib
import functools
import itertools
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from distinit._collectives import allgather_object, barrier, broadcast_object
from distinit._core import Group
from distinit._patching import replaced
from distinit._stopping import signals_caught, signals_of
from distinit.lightning import (
    _collectives,
    _connectors,
    _fetchers,
    _meta_device,
    _search,
    _sharding,
)
from distinit.lightning._checkpoints import Resumption
from distinit.lightning._environment import Environment
from distinit.lightning._files import AtomicFileIO, after_pending_saves
from distinit.lightning._hooks import has_batch_hooks, hooks_watched
from distinit.lightning._internals import WrappingCheckpointIO, require_internals
from distinit.lightning._metric_sync import synchronization_checked
from distinit.lightning._metrics import Metrics
from distinit.lightning._preemption import Requeue, stop_if_signalled
from distinit.lightning._step import TrainingStep
from distinit.torch import _spot_check_record, _weights
from distinit.torch._dealing import effective_max_ranks
from distinit.torch._loader import Step, StepLoader, require_micro_batches
from distinit.torch._rank import device
from distinit.torch._sharding import whole_state
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import (
    Training,
    announce,
    scripts_seed,
    seed_epoch,
    start,
    unsupported,
)


class Strategy(DDPStrategy):
    """Trains as DDP would on `micro_batches` devices, with the same bits on any number of ranks.

    The ranks share the batches of validation and testing too. With `shard_evaluation=False` each
    runs them all, which suits a module that collects its outputs in lists of its own. `timeout`
    becomes the option `collective_timeout`. `max_ranks` is that of `distinit.torch.GradientSum`.

    With `sharded=True`, the module applies FSDP2's `fully_shard` in `configure_model`, on
    `self.device_mesh`. A checkpoint is then a folder, unless it has only the weights.
    """

    strategy_name = "distinit"

    def __init__(
        self,
        micro_batches: int,
        *,
        max_ranks: int | None = None,
        sharded: bool = False,
        shard_evaluation: bool = True,
        timeout: timedelta | None = None,
    ) -> None:
        self._dist = dist = start(_scripts_seed(), timeout)
        require_micro_batches(micro_batches)
        super().__init__(cluster_environment=Environment(dist))
        self.set_world_ranks()
        self.micro_batches = micro_batches
        self.max_ranks = effective_max_ranks(max_ranks, micro_batches)
        self._is_sharded = sharded
        self._materialized: list[str] = []
        self._shard_evaluation = shard_evaluation
        self._resumption = Resumption(dist)
        self._requeue = Requeue(dist)
        self._step: TrainingStep | None = None
        # How often each of `fit`, `validate`, `test` and `predict` has been called.
        self._calls: Counter[str] = Counter()
        self._is_loading_training = False
        self._patches = contextlib.ExitStack()
        _connectors.install(Strategy)

    # The devices and the ranks are distinit's, whatever `devices` and `num_nodes` say.

    @property
    def root_device(self) -> torch.device:
        on_gpus = isinstance(self.accelerator, CUDAAccelerator)
        return device(self._dist) if on_gpus else torch.device("cpu")

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        return None if self.accelerator is None else [self.root_device]

    @parallel_devices.setter
    def parallel_devices(self, _devices: object) -> None:
        pass

    @property
    def num_nodes(self) -> int:
        return self._dist.node_count

    @num_nodes.setter
    def num_nodes(self, _count: int) -> None:
        pass

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """A `DistributedSampler` that is made with these shards nothing."""
        return {"num_replicas": 1, "rank": 0}

    def _configure_launcher(self) -> None:
        """Does nothing, since MPI has started the ranks."""

    def setup_distributed(self) -> None:
        trainer = self.lightning_module.trainer
        self._refuse_unsupported(trainer)
        require_internals(trainer)
        trainer._accelerator_connector.use_distributed_sampler = False
        seed = int(os.environ.get("PL_GLOBAL_SEED", self._dist.master_seed))
        self._resumption.begin(broadcast_object(self._dist, seed, name="seed"))
        self._calls[trainer.state.fn] += 1
        self._metrics = Metrics(self._dist, self.lightning_module)
        self._patch(trainer)

    def _patch(self, trainer: Any) -> None:
        """Changes the trainer's loops until `teardown`."""
        enter, loop = self._patches.enter_context, trainer.fit_loop
        enter(_fetchers.fetchers_replaced(trainer))
        load = functools.partial(self._load_training_data, loop.setup_data)
        enter(replaced(loop, setup_data=load, run=functools.partial(self._run_fit_loop, loop.run)))
        enter(replaced(loop.epoch_loop, _broadcast_sigterm_tensor=self._share_sigterm))
        stop = functools.partial(stop_if_signalled, self._dist, trainer, self._requeue)
        enter(hooks_watched(self._dist, trainer, self._metrics, exit_if_signalled=stop))
        enter(synchronization_checked(self._dist))
        if signals_of(self._dist) != "none":
            # Lightning's signal handlers would replace ours, and reset all handlers at the end.
            enter(replaced(trainer._signal_connector, register_signal_handlers=lambda: None))
        if trainer.state.fn == "fit":
            enter(signals_caught(self._dist))

    def _run_fit_loop(self, run: Callable[[], None]) -> None:
        run()
        self._resumption.on_loop_end(self.lightning_module.trainer)

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        on_meta = self._is_sharded and empty_init
        # Lightning would make the whole model on the GPU.
        place = torch.device("meta" if on_meta else "cpu")
        with place if self._is_sharded else super().tensor_init_context(empty_init):
            yield

    def model_sharded_context(self) -> contextlib.AbstractContextManager[None]:
        if not self._is_sharded:
            return contextlib.nullcontext()
        return _sharding.configuring(
            self._dist, self.lightning_module, self.root_device, self._materialized
        )

    def setup(self, trainer: Any) -> None:
        _sharding.prepare(
            self._dist, self.lightning_module, self._materialized, is_asked_for=self._is_sharded
        )
        super(DDPStrategy, self).setup(trainer)
        if trainer.state.fn == "fit":
            if self._is_sharded:
                _sharding.require_shared_folders(self._dist, trainer)
            self._resumption.baseline.note_model(self.lightning_module)
            self._resumption.restore_tensors(trainer)
            _spot_check_record.folders_of[self.lightning_module] = _search.searches_of(trainer)
            self._training = Training(
                self._dist, self.lightning_module, self.micro_batches, self.max_ranks
            )
        else:
            broadcast_parameters(self._dist, self.lightning_module)

    def _share_sigterm(self) -> None:
        """Replaces Lightning's broadcast of SIGTERM by ours, which names a rank that is late."""
        trainer = self.lightning_module.trainer
        if signals_of(self._dist) == "none" and self.broadcast(trainer.received_sigterm):
            raise SIGTERMException

    def _setup_model(self, model: torch.nn.Module) -> torch.nn.Module:
        return model

    def _refuse_unsupported(self, trainer: Any) -> None:
        if not isinstance(self.accelerator, (CPUAccelerator, CUDAAccelerator)):
            raise unsupported(type(self.accelerator).__name__, "use the CPU or NVIDIA GPUs")
        if trainer.state.fn != "fit":
            return
        if self._is_sharded:
            _sharding.refuse_unsupported(trainer, self.checkpoint_io)
        if self._layer_sync is not None:
            raise unsupported(
                "sync_batchnorm", "it normalises over as many batches as there are ranks"
            )
        if not self.lightning_module.automatic_optimization:
            raise unsupported(
                "manual optimization",
                "training_step would update the weights for each micro-batch; use"
                " distinit.torch.GradientSum in a loop of your own",
            )

    # Data

    def _load_training_data(self, load: Callable[[], None]) -> None:
        """Seeds around `load`, Lightning's method that makes an epoch's loader when one is due."""
        trainer, seed = self.lightning_module.trainer, self._resumption.seed
        epoch, period = trainer.current_epoch, trainer.reload_dataloaders_every_n_epochs
        seed_epoch(self._dist, seed, epoch - epoch % period if period else 0, "loader")
        with replaced(self, _is_loading_training=True):
            load()
        seed_epoch(self._dist, seed, epoch)

    def process_dataloader(self, dataloader: Any) -> _fetchers.LoaderView:
        trainer, seed = self.lightning_module.trainer, self._resumption.seed
        if isinstance(dataloader, _fetchers.LoaderView):
            dataloader = dataloader.steps.loader
        if self._is_loading_training:
            steps = StepLoader(
                self._dist, dataloader, self.micro_batches, seed=seed, max_ranks=self.max_ranks
            )
            # Lightning's loop wants a batch on a rank that has nothing to compute, too.
            steps._extra_load = "always" if has_batch_hooks(trainer) else "when idle"
            steps._deals_in_rounds = self._is_sharded
            self._resumption.steps = steps
            return _fetchers.LoaderView(steps, counts_steps=True)
        group = self._dist if self._shard_evaluation or trainer.predicting else self._alone
        steps = StepLoader(group, dataloader, group.size, seed=seed)
        return _fetchers.LoaderView(steps, counts_steps=False)

    def _evaluation_steps(self, steps: StepLoader) -> StepLoader:
        trainer = self.lightning_module.trainer
        if trainer.sanity_checking:
            # Every rank runs the whole sanity check, whose two batches would leave most ranks idle.
            return StepLoader(self._alone, steps.loader, 1, seed=self._resumption.seed)
        # Within a training, augmentation is the same each time. Separate calls draw anew.
        steps.set_epoch(0 if trainer.state.fn == "fit" else self._calls[trainer.state.fn] - 1)
        return steps

    @functools.cached_property
    def _alone(self) -> Group:
        """A group of only this rank, for an evaluation that is not shared."""
        group = self._dist.split(self._dist.rank, name="evaluation")
        assert group is not None
        return group

    def _begin_step(self, step: Step) -> Any:
        """Returns the batch that Lightning moves to the device and shows to its hooks."""
        # A tuner loads a checkpoint in the middle of a `fit`, and no `on_train_start` follows.
        self._resumption.forget_checkpoint()
        self._step = TrainingStep(self.lightning_module, step, self._training, self._metrics)
        return self._step.first_batch()

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        batch = super().batch_to_device(batch, device, dataloader_idx)
        if self._step is not None and not self._step.is_transferred:
            self._step.transfer_rest(batch)
        return batch

    # A step

    def training_step(self, _batch: Any, *arguments: Any) -> dict[str, Any]:
        assert self._step is not None
        stock: Callable[..., Any] = super().training_step
        return self._step.run(lambda batch: stock(batch, *arguments))

    def backward(self, closure_loss: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """The backward passes have run, so `on_after_backward` sees the sum, as under DDP."""
        assert self._step is not None
        self._step.restore_gradients()
        return self.precision_plugin.post_backward(closure_loss, self.lightning_module)

    def optimizer_step(self, *arguments: Any, **options: Any) -> Any:
        result = super().optimizer_step(*arguments, **options)
        self._training.audit(self.lightning_module.trainer.global_step)
        return result

    def on_train_start(self) -> None:
        trainer = self.lightning_module.trainer
        self._resumption.on_train_start(trainer, self._metrics)
        if self._resumption.steps is not None:
            announce(self._dist, self._resumption.steps)

    def on_predict_end(self) -> None:
        """`predict` returns all ranks' predictions. Writers have had this rank's alone."""
        loop = self.lightning_module.trainer.predict_loop
        for predictions in loop._predictions if loop.return_predictions else ():
            shares = allgather_object(self._dist, predictions, name="predictions")
            rounds = range(len(shares[0]))
            predictions[:] = itertools.chain(
                *(share[i : i + 1] for i in rounds for share in shares)
            )

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if isinstance(exception, SIGTERMException):
            # Lightning's exception would end the unfinished job with status 0.
            exception.code = 128 + signal.SIGTERM

    def teardown(self) -> None:
        self._step = None
        self._patches.close()
        # After a failed setup, Lightning could not move such a module, and would hide the cause.
        module = self.lightning_module
        if module is None or not _meta_device.holds_meta_tensors(module):
            super().teardown()

    # Checkpoints

    @property
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io: CheckpointIO | None = AtomicFileIO()
        elif isinstance(self._checkpoint_io, WrappingCheckpointIO):
            # A wrapper keeps the one that the user has given it.
            self._checkpoint_io.checkpoint_io = AtomicFileIO()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        module = self.lightning_module
        sharded = _weights.sharded_fingerprints_of(module) if self._is_sharded else {}
        # A trainer that has not run yet has nothing to add.
        if self.is_global_zero and self._calls:
            checkpoint = self._resumption.with_state(
                checkpoint, module.trainer, self._metrics, sharded
            )
        # Lightning's method refuses any `storage_options`.
        if sharded and "optimizer_states" in checkpoint and storage_options is None:
            _sharding.save(self._dist, checkpoint, filepath)
            return
        if sharded:
            weights = whole_state.gathered(checkpoint["state_dict"], is_kept=self.is_global_zero)
            checkpoint = {**checkpoint, "state_dict": weights}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        remove = functools.partial(super().remove_checkpoint, filepath)
        after_pending_saves(self.checkpoint_io, remove)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if _sharding.is_sharded_checkpoint(self._dist, checkpoint_path):
            module = self.lightning_module
            checkpoint = _sharding.load(self._dist, checkpoint_path, module, weights_only)
        else:
            checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        self._resumption.read(checkpoint, str(checkpoint_path))
        return checkpoint

    def load_model_state_dict(self, *arguments: Any, **options: Any) -> None:
        module = self.lightning_module
        if self.precision_plugin.precision == "64-true":
            # Lightning would convert it later, after the saved weights were rounded to float32.
            self.precision_plugin.convert_module(module)
        if module.trainer.state.fn == "fit":
            self._resumption.baseline.note_model(module)
        with whole_state.accepted_by(module):
            super().load_model_state_dict(*arguments, **options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers if self._is_sharded else ():
            whole_state.split_optimizer_state(optimizer)

    # Collectives. They run on distinit's, which check each call and name a late rank. A group of
    # the user's own stays with torch.distributed.

    def barrier(self, name: str | None = None) -> None:
        _collectives.check_call(self._dist, "barrier")
        barrier(self._dist, name=name or "")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        _collectives.check_call(self._dist, "broadcast, which trainer.log_dir calls too,")
        return broadcast_object(self._dist, obj, src, name="Lightning")

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, torch.Tensor) or not _is_world(group):
            return super().reduce(tensor, group, reduce_op)
        _collectives.check_call(self._dist, "reduce")
        return _collectives.reduce(self._reduction_group(), tensor, reduce_op)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        _collectives.check_call(self._dist, "all_gather")
        if sync_grads or not _is_world(group):
            return super().all_gather(tensor, group, sync_grads)
        trainer = self.lightning_module.trainer
        is_share = trainer.evaluating and not trainer.sanity_checking
        return _collectives.all_gather(self._reduction_group(), tensor, is_share=is_share)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        _collectives.check_call(self._dist, "reduce_boolean_decision")
        votes = allgather_object(self._dist, bool(decision), name="vote")
        return False not in votes if all else True in votes

    def _reduction_group(self) -> Group:
        """The ranks that a reduction covers. A rank that evaluates all batches is alone in it."""
        trainer = getattr(self.lightning_module, "_trainer", None)
        is_evaluating = trainer is not None and (trainer.evaluating or trainer.sanity_checking)
        return self._alone if is_evaluating and not self._shard_evaluation else self._dist


def _is_world(group: object) -> bool:
    return group is None or group is torch.distributed.group.WORLD


def _scripts_seed() -> int | None:
    given = os.environ.get("PL_GLOBAL_SEED")
    return scripts_seed() if given is None else int(given)
