"""Refuses a torchmetric whose value would grow with the number of ranks.

A metric that is updated outside the steps, as in `on_train_epoch_end`, synchronizes itself when it
is computed. If every rank has made the same updates, it then counts them once for each rank. That
leaves a mean or a maximum as it was, but multiplies a sum.
"""

import contextlib
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torchmetrics import Metric

from distinit import _strict
from distinit._audit import fingerprint
from distinit._collectives import allgather_object
from distinit._core import Context
from distinit._patching import replaced


def synchronization_checked(dist: Context) -> contextlib.AbstractContextManager[None]:
    """Within the block, each synchronization of a metric over all ranks is checked."""
    stock_sync = Metric.sync

    def sync(metric: Metric, *arguments: Any, **options: Any) -> None:
        local_state = dict(metric.metric_state)
        stock_sync(metric, *arguments, **options)
        if dist.size > 1 and metric._is_synced and metric.process_group is None:
            _require_same_value_as_alone(dist, metric, local_state)

    return replaced(Metric, sync=sync)


def _require_same_value_as_alone(dist: Context, metric: Metric, local_state: Any) -> None:
    """Collective. States that differ between ranks are shares of the data, and may be added."""
    hashes = apply_to_collection(local_state, torch.Tensor, lambda state: fingerprint([state]))
    all_hashes = allgather_object(dist, hashes, name="Metric.sync")
    if any(other != hashes for other in all_hashes) or not metric.update_called:
        return
    # The class's method computes the value without synchronizing again.
    compute = type(metric).compute
    with replaced(metric, **local_state):
        value_alone = compute(metric)
    try:
        torch.testing.assert_close(compute(metric), value_alone, equal_nan=True)
    except AssertionError:
        _strict.refuse(
            dist,
            f"a {type(metric).__name__} has the same state on all ranks, so its value would depend"
            " on their number; update it in a step, or if every rank updates it with the whole"
            " data, make it with sync_on_compute=False",
            on_all_ranks=True,
        )
