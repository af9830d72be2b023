"""Changes two decisions that Lightning takes before it calls the strategy: devices and resuming."""

import functools
import types
from collections.abc import Callable
from typing import Any

from lightning.pytorch.trainer.connectors import checkpoint_connector

from distinit import _core
from distinit._collectives import result_of_rank_zero
from distinit._errors import bad_input
from distinit._patching import replaced, wrap
from distinit.lightning._internals import AcceleratorConnector, CheckpointConnector
from distinit.lightning._search import newest_checkpoint


@functools.cache
def install(strategy_type: type[Any]) -> None:
    """The wrappers act only for a trainer whose strategy is a `strategy_type`."""

    def take_devices(
        stock: Callable[..., None], connector: Any, devices: Any, num_nodes: int
    ) -> None:
        """Lightning would look for all `devices` among the GPUs that one rank sees."""
        stock(connector, devices, num_nodes)
        if isinstance(connector._strategy_flag, strategy_type):
            _require_launcher(connector._strategy_flag, devices, num_nodes)
            stock(connector, 1, 1)  # One device on one node.

    def choose_checkpoint(
        stock: Callable[..., Any], connector: Any, state_fn: Any, ckpt_path: Any, **options: Any
    ) -> Any:
        """Under Slurm, Lightning would load any `hpc_ckpt` that an earlier job has left behind."""
        trainer = connector.trainer
        if not isinstance(trainer.strategy, strategy_type):
            return stock(connector, state_fn, ckpt_path, **options)
        if state_fn == "fit":
            own_checkpoint = trainer.strategy._requeue.begin_fit(trainer)
            ckpt_path = ckpt_path or own_checkpoint
            trainer.strategy._requeue.is_automatic = ckpt_path == "auto"
            if ckpt_path == "auto":
                find = functools.partial(newest_checkpoint, trainer)
                ckpt_path = result_of_rank_zero(trainer.strategy._dist, find, name="ckpt_path")
        no_slurm = types.SimpleNamespace(detect=lambda: False)
        with replaced(checkpoint_connector, SLURMEnvironment=no_slurm):
            return stock(connector, state_fn, ckpt_path, **options)

    wrap(AcceleratorConnector, "_check_device_config_and_set_final_flags", take_devices)
    wrap(CheckpointConnector, "_parse_ckpt_path", choose_checkpoint)


def _require_launcher(strategy: Any, devices: Any, num_nodes: int) -> None:
    ranks = _count_of(devices) * num_nodes
    if ranks > 1 and strategy.world_size == 1 and not _core.has_launcher():
        raise bad_input(
            f"devices={devices!r} and num_nodes={num_nodes} ask for {ranks} ranks, but distinit's"
            " strategy starts none, and no launcher has started this script; run it as: distinit"
            f" run -n {ranks} SCRIPT. To train on one rank, leave both out"
        )


def _count_of(devices: Any) -> int:
    """How many devices the trainer's argument names. "auto" and -1 count as one."""
    if isinstance(devices, str):
        entries = [entry for entry in devices.split(",") if entry.strip()]
        return int(devices) if devices.strip().isdecimal() else len(entries)
    return max(devices, 1) if isinstance(devices, int) else len(devices)
