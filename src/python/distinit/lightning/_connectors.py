"""Steps into two decisions that Lightning takes before it calls the strategy."""

import functools
import types
from typing import Any

from lightning.pytorch.trainer.connectors import checkpoint_connector
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from distinit import _core
from distinit._errors import bad_input
from distinit._patching import replaced, require_attributes


@functools.cache
def install(strategy_type: type[Any]) -> None:
    """Trainers with other strategies are left as they are."""
    _ignore_devices(strategy_type)
    _ignore_stale_checkpoints(strategy_type)


def _ignore_devices(strategy_type: type[Any]) -> None:
    """Lightning would look for all `devices` among the GPUs that one rank sees."""
    require_attributes(_AcceleratorConnector, "_check_device_config_and_set_final_flags")
    stock = _AcceleratorConnector._check_device_config_and_set_final_flags

    def take_flags(connector: Any, devices: Any, num_nodes: int) -> None:
        stock(connector, devices, num_nodes)
        if not isinstance(connector._strategy_flag, strategy_type):
            return
        ranks = _count_of(devices) * num_nodes
        if ranks > 1 and connector._strategy_flag.world_size == 1 and not _core.has_launcher():
            raise bad_input(
                f"devices={devices!r} and num_nodes={num_nodes} ask for {ranks} ranks, but"
                " distinit's strategy starts none, and no launcher has started this script; run it"
                f" as: distinit run -n {ranks} SCRIPT. To train on one rank, leave both out"
            )
        stock(connector, 1, 1)

    _AcceleratorConnector._check_device_config_and_set_final_flags = take_flags


def _count_of(devices: Any) -> int:
    """It is 1 for "auto" and -1, which take whatever there is."""
    if isinstance(devices, str):
        entries = [entry for entry in devices.split(",") if entry.strip()]
        return int(devices) if devices.strip().isdecimal() else len(entries)
    return max(devices, 1) if isinstance(devices, int) else len(devices)


def _ignore_stale_checkpoints(strategy_type: type[Any]) -> None:
    """Under Slurm, Lightning would load any `hpc_ckpt` that an earlier job has left behind."""
    connector_type = checkpoint_connector._CheckpointConnector
    require_attributes(connector_type, "_parse_ckpt_path")
    stock = connector_type._parse_ckpt_path
    no_slurm = types.SimpleNamespace(detect=lambda: False)

    def choose_path(connector: Any, state_fn: Any, ckpt_path: Any, **options: Any) -> Any:
        trainer = connector.trainer
        if not isinstance(trainer.strategy, strategy_type):
            return stock(connector, state_fn, ckpt_path, **options)
        if state_fn == "fit":
            own_checkpoint = trainer.strategy._requeue.begin_fit(trainer)
            ckpt_path = ckpt_path or own_checkpoint
        with replaced(checkpoint_connector, SLURMEnvironment=no_slurm):
            return stock(connector, state_fn, ckpt_path, **options)

    connector_type._parse_ckpt_path = choose_path
