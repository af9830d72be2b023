"""Refuses a torchmetric whose value would grow with the number of ranks.

A metric that is updated outside the steps, as in `on_train_epoch_end`, synchronizes itself when it
is computed. If every rank has made the same updates, it then counts them once for each rank. That
multiplies a sum, which is refused. It changes a mean only by rounding, so such a metric gets the
state that it would have in a job of one rank.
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
        is_over_all_ranks = (process_group or metric.process_group) is None
        if not (has_exchanged and dist.size > 1 and is_over_all_ranks):
            return
        # States that differ between ranks are shares of the data, and may be added.
        if not _is_same_on_all_ranks(dist, local_state) or not metric.update_called:
            return
        # The comparison uses copies, since a user's `compute` may change the metric's state.
        alone = copy.deepcopy(metric)
        sync_as_only_rank(alone)
        if _have_same_value(copy.deepcopy(metric), alone):
            sync_as_only_rank(metric)
        else:
            _refuse(dist, metric)

    def sync_as_only_rank(metric: Metric) -> None:
        metric.unsync()
        stock_sync(metric, lambda state, **_: [state], distributed_available=lambda: True)

    return replaced(Metric, sync=sync)


def _is_same_on_all_ranks(dist: Context, state: Any) -> bool:
    """Collective."""
    hashes = apply_to_collection(state, torch.Tensor, lambda tensor: fingerprint([tensor]))
    return all(other == hashes for other in allgather_object(dist, hashes, name="Metric.sync"))


def _have_same_value(first: Metric, second: Metric) -> bool:
    """Whether the values of two synchronized metrics are equal within rounding."""
    # The class's method computes the value without synchronizing again.
    values = [type(metric).compute(metric) for metric in (first, second)]
    try:
        torch.testing.assert_close(*values, rtol=1e-5, atol=0, equal_nan=True, check_dtype=False)
    except AssertionError:
        return False
    except TypeError:  # The values are not made of numbers.
        return repr(values[0]) == repr(values[1])
    return True


def _refuse(dist: Context, metric: Metric) -> None:
    _strict.refuse(
        dist,
        f"a {type(metric).__name__} has the same state on all ranks, so its value would depend"
        " on their number; update it in a step, or if every rank updates it with the whole"
        " data, make it with sync_on_compute=False",
        on_all_ranks=True,
    )
