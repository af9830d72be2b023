"""What a micro-batch logs and measures. It is recorded where it ran, and applied on every rank."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _Sync,
)
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from distinit._patching import replaced
from distinit.lightning._collectives import Collectives

_MERGEABLE = (dim_zero_sum, dim_zero_max, dim_zero_min, dim_zero_cat)


@dataclass
class _Logged:
    """One call of `self.log`. For a `Metric`, the value is its result for this batch, if any."""

    value: Any
    batch_size: int
    is_metric: bool
    options: dict[str, Any]


@dataclass
class Record:
    """Of one micro-batch."""

    logged: dict[tuple[str, str], list[_Logged]] = field(default_factory=dict)
    # By the metric's name in the module: its number of updates, and the state that they made.
    updates: dict[str, tuple[int, dict[str, Any]]] = field(default_factory=dict)

    def to_cpu(self) -> "Record":
        record: Record = move_data_to_device(self, torch.device("cpu"))
        return record


class Metrics:
    def __init__(self, module: Any, collectives: Collectives) -> None:
        self._module = module
        self._collectives = collectives
        # Kept until they are used, since a state may be large and belong to another stage.
        self._blanks: dict[tuple[str, int], dict[str, Any]] = {}

    @contextlib.contextmanager
    def recording(self, loop: Any, batch: Any) -> Iterator[Record]:
        """Around a micro-batch. `self.log` reaches no logger, and each metric starts afresh."""
        record = Record()
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self._collectives, is_in_micro_batch=True))
            if getattr(loop, "_results", None) is not None:
                stack.enter_context(replaced(loop, _results=_Recorder(record, batch)))
            for name, layer in self._module.named_modules():
                if isinstance(layer, MetricCollection):
                    # Its members would share their states once this rank has updated it.
                    layer._enable_compute_groups = layer._groups_checked = False
                elif isinstance(layer, Metric):
                    stack.enter_context(replaced(layer, distributed_available_fn=_never))
                    if self._can_merge(name, layer):
                        stack.enter_context(self._afresh(name, layer, record))
            yield record

    def apply(self, records: list[Record], results: Any) -> None:
        """As if the records' micro-batches had been one batch."""
        records = move_data_to_device(records, self._module.device)
        calls = defaultdict(list)
        for record in records:
            for name, (count, state) in record.updates.items():
                _merge(self._module.get_submodule(name), count, state)
            for key, own in record.logged.items():
                for turn, call in enumerate(own):
                    calls[key, turn].append(call)
        for ((hook, name), _), alike in calls.items():
            options, value = alike[0].options, _combined(alike)
            if alike[0].is_metric:
                metric = self._module.get_submodule(options["metric_attribute"])
                metric._forward_cache, value = value, metric
            size = sum(call.batch_size for call in alike)
            # The value is the same on all ranks already.
            synced = {"sync_dist": True, "sync_dist_fn": _Sync.no_op}
            results.log(hook, name, value, **options, **synced, batch_size=size)

    @contextlib.contextmanager
    def _afresh(self, name: str, metric: Metric, record: Record) -> Iterator[None]:
        blank = self._blanks.pop((name, id(metric)), None) or _blank_state(metric)
        with replaced(metric, **blank, _update_count=0, _computed=None, _forward_cache=None):
            yield
            state = {key: getattr(metric, key) for key in blank}
            if metric.update_called:
                record.updates[name] = metric._update_count, state
            elif all(state[key] is blank[key] for key in blank):
                self._blanks[name, id(metric)] = blank

    def _can_merge(self, name: str, metric: Metric) -> bool:
        """Any other is left to sum itself over the ranks, as it does under DDP."""
        can_merge = all(
            reduce in _MERGEABLE or isinstance(metric._defaults[key], list)
            for key, reduce in metric._reductions.items()
        )
        if not can_merge:
            self._collectives.warn(
                f"the metric {name!r} ({type(metric).__name__}) has a state that does not add up,"
                " so its last bits depend on the number of ranks"
            )
        return can_merge and bool(metric._defaults)


class _Recorder(_ResultCollection):
    """Holds no result, so Lightning finds nothing to report."""

    def __init__(self, record: Record, batch: Any) -> None:
        super().__init__(training=False)
        self._record = record
        self.batch = batch

    @torch.compiler.disable
    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        size = options.pop("batch_size")
        for key in ("sync_dist", "sync_dist_fn", "sync_dist_group"):
            del options[key]
        is_metric = isinstance(value, Metric)
        if is_metric:
            value = value._forward_cache
        if size is None:
            is_weighed = options["on_epoch"] and _meta(options).is_mean_reduction and not is_metric
            size = extract_batch_size(self.batch) if is_weighed else 1
        value = value.detach().clone() if isinstance(value, torch.Tensor) else None
        calls = self._record.logged.setdefault((hook, name), [])
        calls.append(_Logged(value, size, is_metric, options))


def _combined(calls: list[_Logged]) -> Any:
    if len(calls) == 1 or any(call.value is None for call in calls):
        return calls[0].value
    values = torch.stack([call.value for call in calls])
    dtype = torch.promote_types(values.dtype, torch.get_default_dtype())
    meta = _meta(calls[0].options)
    if not meta.is_mean_reduction:
        return meta.reduce_fx(values.double()).to(dtype)
    sizes = values.new_tensor([call.batch_size for call in calls], dtype=torch.float64)
    return ((values.double().movedim(0, -1) * sizes).sum(-1) / sizes.sum()).to(dtype)


def _meta(options: dict[str, Any]) -> _Metadata:
    return _Metadata("", "", reduce_fx=options["reduce_fx"])


def _blank_state(metric: Metric) -> dict[str, Any]:
    return {
        key: default.to(metric.device, copy=True) if isinstance(default, torch.Tensor) else []
        for key, default in metric._defaults.items()
    }


def _merge(metric: Metric, count: int, state: dict[str, Any]) -> None:
    for key, new in state.items():
        old, reduce = getattr(metric, key), metric._reductions[key]
        if isinstance(old, list):
            old.extend(move_data_to_device(new, "cpu") if metric.compute_on_cpu else new)
        elif reduce is dim_zero_cat:
            setattr(metric, key, torch.cat([old, new]))
        else:
            setattr(metric, key, reduce(torch.stack(torch.broadcast_tensors(old, new))))
    metric._update_count += count
    metric._computed = None
    # Every rank has the whole state now.
    metric.distributed_available_fn = _never


def _never() -> bool:
    return False
