"""Refuses a torchmetric whose value would grow with the number of ranks.

A metric that is updated outside the steps, as in `on_train_epoch_end`, synchronizes itself when it
is computed. If every rank has made the same updates, it then counts them once for each rank. That
changes a mean only by rounding, but multiplies a sum.
"""

import contextlib
import copy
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

    def sync(
        metric: Metric, dist_sync_fn: Any = None, process_group: Any = None, *rest: Any, **more: Any
    ) -> None:
        local_state, was_synced = dict(metric.metric_state), metric._is_synced
        stock_sync(metric, dist_sync_fn, process_group, *rest, **more)
        # The check is collective, so it may follow only an exchange in which all ranks took part.
        has_exchanged = local_state and metric._is_synced and not was_synced
        if has_exchanged and dist.size > 1 and (process_group or metric.process_group) is None:
            _require_same_value_as_alone(dist, metric, local_state)

    return replaced(Metric, sync=sync)


def _require_same_value_as_alone(dist: Context, metric: Metric, local_state: Any) -> None:
    """Collective. States that differ between ranks are shares of the data, and may be added."""
    hashes = apply_to_collection(local_state, torch.Tensor, lambda state: fingerprint([state]))
    all_hashes = allgather_object(dist, hashes, name="Metric.sync")
    if any(other != hashes for other in all_hashes) or not metric.update_called:
        return
    if _has_synchronization_changed_value(metric):
        _strict.refuse(
            dist,
            f"a {type(metric).__name__} has the same state on all ranks, so its value would depend"
            " on their number; update it in a step, or if every rank updates it with the whole"
            " data, make it with sync_on_compute=False",
            on_all_ranks=True,
        )


def _has_synchronization_changed_value(metric: Metric) -> bool:
    """Computes on copies, since a user's `compute` may change the metric's state."""
    # The class's method computes the value without synchronizing again.
    compute = type(metric).compute
    try:
        alone = copy.deepcopy(metric)
        alone.unsync()
        values = compute(copy.deepcopy(metric)), compute(alone)
    except Exception:  # A user's `compute` may work only on a synchronized state.
        return False
    try:
        torch.testing.assert_close(*values, rtol=1e-5, atol=0, equal_nan=True, check_dtype=False)
    except AssertionError:
        return True
    except TypeError:  # The value is not made of numbers.
        pass
    return False
