"""What `self.log` and the metrics have added up so far, which Lightning's checkpoints leave out.

Schedulers, early stopping and the choice of the best model read these totals at an epoch's end.
"""

import builtins
from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _Sync
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from distinit.lightning._metrics import Metrics, is_merged, mark_merged

# The arguments of `self.log` that Lightning keeps as they were given.
_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


def totals_of(trainer: Any, metrics: Metrics) -> dict[str, Any]:
    """It holds only tensors and plain values, so a checkpoint still loads with `weights_only`."""
    logged = [
        _describe_logged(result)
        for result in trainer.fit_loop.epoch_loop._results.values()
        if result.meta.on_epoch and not result.has_reset and result.meta.sync.group is None
    ]
    # A checkpoint that ends a validation is saved just before Lightning resets that one's metrics.
    validation = trainer.fit_loop.epoch_loop.val_loop._results.values()
    left_out = {result.meta.metric_attribute for result in validation} | metrics.of_evaluation
    states = {
        name: {
            "count": metric._update_count,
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
    """Once an epoch has ended, Lightning resets what was logged in it."""
    logged = move_data_to_device(totals["logged"], trainer.strategy.root_device)
    were_reset = {entry["metric_attribute"] for entry in logged} if has_epoch_ended else set()
    by_name = metrics.by_name()
    for name, saved in totals["metrics"].items():
        metric = by_name.get(name)
        if metric is None or name in were_reset:
            continue
        for key, value in saved["state"].items():
            stays_on_cpu = metric.compute_on_cpu and isinstance(value, list)
            setattr(
                metric, key, value if stays_on_cpu else move_data_to_device(value, metric.device)
            )
        metric._update_count, metric._computed = saved["count"], None
        if saved["is_merged"]:
            mark_merged(metric)
    for entry in () if has_epoch_ended else logged:
        _log_again(trainer, entry, by_name)


def _state_of(metric: Metric) -> dict[str, Any]:
    """Empty if it was not updated, or if it holds anything but tensors."""
    state = {key: getattr(metric, key) for key in metric._defaults}
    lists = [value if isinstance(value, list) else [value] for value in state.values()]
    is_plain = all(isinstance(item, torch.Tensor) for items in lists for item in items)
    return state if metric.update_called and is_plain else {}


def _describe_logged(result: Any) -> dict[str, Any]:
    meta = result.meta
    totals = {key: getattr(result, key).detach() for key in result._defaults}
    return {
        **{name: getattr(meta, name) for name in ("fx", "name", "enable_graph", *_OPTIONS)},
        "reduction": meta.reduce_fx.__name__,
        "is_builtin_reduction": meta.reduce_fx in (sum, max, min),
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "is_merged": meta.sync.fn is _Sync.no_op,
        "totals": totals,
    }


def _log_again(trainer: Any, entry: dict[str, Any], metrics: dict[str, Metric]) -> None:
    """With the first call's arguments, since Lightning requires all later ones to match them."""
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
        sync_dist_fn=_Sync.no_op if entry["is_merged"] else trainer.strategy.reduce,
        batch_size=1,
    )
    result = results[f"{entry['fx']}.{entry['name']}"]
    # The value of the last step is not known.
    result._forward_cache = None
    vars(result).update(totals)
