"""Lightning's private classes and functions that the adapter uses. Check them at each new release.

The private attributes of Lightning's loops are used where the adapter does a loop's work: mostly in
`_fetchers.py`, `_loop_position.py` and `_epoch_totals.py`. Those of torchmetrics are in
`_metrics.py`.
"""

from typing import Any

from lightning.pytorch.loops import fetchers, fit_loop
from lightning.pytorch.plugins.io import wrapper
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors import accelerator_connector, checkpoint_connector
from lightning.pytorch.trainer.connectors.logger_connector import result

from distinit._patching import require_attributes

AcceleratorConnector = accelerator_connector._AcceleratorConnector
CheckpointConnector = checkpoint_connector._CheckpointConnector
WrappingCheckpointIO = wrapper._WrappingCheckpointIO
# A fetcher hands batches to a loop. The second kind serves a step that takes `dataloader_iter`.
DataFetcher, IteratorFetcher = fetchers._DataFetcher, fetchers._DataLoaderIterDataFetcher
# What `self.log` writes to, the options of one logged value, and the reduction that does nothing.
ResultCollection, Metadata, no_sync = result._ResultCollection, result._Metadata, result._Sync.no_op


def require_internals(trainer: Any) -> None:
    """Raises if Lightning has lost a name that the adapter overrides, replaces or assigns."""
    require_attributes(DDPStrategy, "_configure_launcher", "_setup_model", "setup_distributed")
    require_attributes(fit_loop, "_select_data_fetcher")
    require_attributes(call, "_call_callback_hooks", "_call_lightning_module_hook")
    require_attributes(trainer._accelerator_connector, "use_distributed_sampler")
    require_attributes(trainer._logger_connector, "_first_loop_iter")
    require_attributes(trainer.fit_loop, "_restarting")
    require_attributes(trainer.fit_loop.epoch_loop.val_loop, "_has_run", "_restart_stage")
