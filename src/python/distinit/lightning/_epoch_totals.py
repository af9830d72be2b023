"""Saves and restores the running totals of `self.log` and of torchmetrics within an epoch.

Lightning's checkpoints leave them out. But schedulers, early stopping and the choice of the best
model read them when the epoch ends.
"""

import builtins
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from distinit.lightning._internals import no_sync
from distinit.lightning._metrics import Metrics, is_merged, load_state, mark_merged

# The arguments of `self.log` that Lightning keeps as they were given.
_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


def totals_of(trainer: Any, metrics: Metrics) -> dict[str, Any]:
    """The totals as tensors and plain values, so that a checkpoint loads with `weights_only`."""
    logged = [
        _describe_logged(result)
        for result in trainer.fit_loop.epoch_loop._results.values()
        if result.meta.on_epoch and not result.has_reset and result.meta.sync.group is None
    ]
    # A checkpoint that ends a validation is saved just before Lightning resets the torchmetrics
    # of that validation.
    validation = trainer.fit_loop.epoch_loop.val_loop._results.values()
    left_out = {result.meta.metric_attribute for result in validation} | metrics.of_evaluation
    states = {
        name: {
            "count": metric.update_count,
            "is_merged": is_merged(metric),
            "state": state,
        }
        for name, metric in metrics.by_name().items()
        if name not in left_out and (state := _state_of(metric))
    }
    return dict(move_data_to_device({"logged": logged, "metrics": states}, torch.device("cpu")))


def restore_totals(
    trainer: Any, metrics: Metrics, totals: dict[str, Any], *, has_epoch_ended: bool
) -> None:
    """Restores `totals_of`'s result, except what Lightning resets if the epoch has ended."""
    logged = move_data_to_device(totals["logged"], trainer.strategy.root_device)
    were_reset = {entry["metric_attribute"] for entry in logged} if has_epoch_ended else set()
    by_name = metrics.by_name()
    for name, saved in totals["metrics"].items():
        metric = by_name.get(name)
        if metric is not None and name not in were_reset:
            load_state(metric, saved["state"], saved["count"])
            if saved["is_merged"]:
                mark_merged(metric)
    for entry in () if has_epoch_ended else logged:
        _log_again(trainer, entry, by_name)


def _state_of(metric: Metric) -> dict[str, Any]:
    """The metric's state. It is empty before an update, or if it holds anything but tensors."""
    state = metric.metric_state
    lists = [value if isinstance(value, list) else [value] for value in state.values()]
    is_plain = all(isinstance(item, torch.Tensor) for items in lists for item in items)
    return state if metric.update_called and is_plain else {}


def _describe_logged(result: Any) -> dict[str, Any]:
    meta = result.meta
    totals = {key: value.detach() for key, value in result.metric_state.items()}
    return {
        **{name: getattr(meta, name) for name in ("fx", "name", "enable_graph", *_OPTIONS)},
        "reduction": meta.reduce_fx.__name__,
        "is_builtin_reduction": meta.reduce_fx in (sum, max, min),
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "is_merged": meta.sync.fn is no_sync,
        "totals": totals,
    }


def _log_again(trainer: Any, entry: dict[str, Any], metrics: dict[str, Metric]) -> None:
    """Recreates a logged value with its total. Later calls must match the options given here."""
    totals, results = entry["totals"], trainer.fit_loop.epoch_loop._results
    value = totals["value"] if totals else metrics.get(entry["metric_attribute"])
    if value is None:
        return
    results.log(
        entry["fx"],
        entry["name"],
        value,
        **{
            name: entry[name] for name in ("enable_graph", "sync_dist", "rank_zero_only", *_OPTIONS)
        },
        reduce_fx=getattr(builtins if entry["is_builtin_reduction"] else torch, entry["reduction"]),
        sync_dist_fn=no_sync if entry["is_merged"] else trainer.strategy.reduce,
        batch_size=1,
    )
    result = results[f"{entry['fx']}.{entry['name']}"]
    # The value of the last step is not known.
    result._forward_cache = None
    vars(result).update(totals)
