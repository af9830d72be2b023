"""Makes `self.log` and torchmetrics cover the micro-batches of all ranks, in their order.

Here a metric is a `torchmetrics.Metric`, and a logged value is what `self.log` was given.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum
from torchmetrics.wrappers import MinMaxMetric, Running

from distinit import _strict
from distinit._core import Context
from distinit._patching import replaced
from distinit.lightning._internals import Metadata, ResultCollection, no_sync
from distinit.torch._assignments import is_plain_attribute

_MERGEABLE = (dim_zero_sum, dim_zero_max, dim_zero_min, dim_zero_cat)
# These wrappers remember earlier values of the metric inside them, so order matters to both.
_WITH_HISTORY = (MinMaxMetric, Running)


@dataclass
class _Logged:
    """One call of `self.log`. For a `Metric`, the value is its result for this batch, if any."""

    value: Any
    batch_size: int
    is_metric: bool
    options: dict[str, Any]


@dataclass
class Record:
    """What one micro-batch has logged, and what it has done to the metrics."""

    # By the hook's name and the logged name.
    logged: dict[tuple[str, str], list[_Logged]] = field(default_factory=dict)
    # By the metric's name in the module: its number of updates, and the state that they made.
    updates: dict[str, tuple[int, dict[str, Any]]] = field(default_factory=dict)
    # By the same names: the attributes that an update has set for the first time.
    new_attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    resets: list[str] = field(default_factory=list)
    # Whether the micro-batch has set `trainer.should_stop`.
    stops: bool = False
    # Messages about what the micro-batch must not do. All ranks raise them together.
    problems: list[str] = field(default_factory=list)

    def to_cpu(self) -> "Record":
        record: Record = move_data_to_device(self, torch.device("cpu"))
        return record


class Metrics:
    """Records what each micro-batch logs and measures, and applies the records on every rank.

    During a micro-batch, `recording` redirects `self.log` and gives each metric a blank state. The
    ranks exchange the resulting `Record`s. `apply` then merges them in order into the real metrics
    and into Lightning's results, so all ranks hold the same totals.
    """

    def __init__(self, dist: Context, module: Any) -> None:
        self._module = module
        self._dist = dist
        # The names of the metrics that an evaluation step has updated.
        self.of_evaluation: set[str] = set()
        # Blank states that no micro-batch has changed. They are reused, since a state may be large.
        self._blanks: dict[tuple[str, int], dict[str, Any]] = {}

    @contextlib.contextmanager
    def recording(self, loop: Any, batch: Any, *, is_shared: bool) -> Iterator[Record]:
        """Wraps a micro-batch, and yields the record that it fills.

        `is_shared` is false if every rank runs this same batch.
        """
        record, trainer = Record(), self._module.trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(trainer, should_stop=trainer.should_stop))
            if getattr(loop, "_results", None) is not None:
                stack.enter_context(replaced(loop, _results=_Recorder(record, batch)))
            metrics = self.by_name()
            unmergeable = {}
            for name, metric in metrics.items():
                stack.enter_context(replaced(metric, distributed_available_fn=_never))
                if not _can_merge(name, metrics):
                    unmergeable[name] = metric.update_count
                elif metric.metric_state:
                    stack.enter_context(self._with_blank_state(name, metric, record))
            yield record
            record.stops = bool(trainer.should_stop)
        for name, count in unmergeable.items():
            if metrics[name].update_count == count:
                continue
            if not is_shared:
                # Every rank has the whole state.
                mark_merged(metrics[name])
            elif not isinstance(metrics.get(name.rpartition(".")[0]), _WITH_HISTORY):
                record.problems.append(
                    f"the metric {name!r} ({type(metrics[name]).__name__}) has a state that cannot"
                    " be merged across ranks, so its value would depend on their number; use"
                    " another metric, or for evaluation pass shard_evaluation=False"
                )
        if is_shared and not trainer.training:
            record.problems += [
                f"{name!r} is logged with rank_zero_only in an evaluation step, so it would cover"
                " only rank 0's share of the batches; log it on all ranks"
                for (_, name), calls in record.logged.items()
                if calls[0].options["rank_zero_only"]
            ]

    def apply(self, records: list[Record], results: Any) -> None:
        """Merges the records, and logs to `results` as if they had been one batch."""
        records = move_data_to_device(records, self._module.device)
        metrics, calls = self.by_name(), defaultdict(list)
        for metric in metrics.values():
            # Drop the cached result, which a rank without a micro-batch would otherwise keep.
            metric._computed = None
        for record in records:
            for problem in record.problems:
                _strict.refuse(self._dist, problem, on_all_ranks=True)
            self._module.trainer.should_stop |= record.stops
            for name in record.resets:
                metrics[name].reset()
            for name, (count, state) in record.updates.items():
                _merge(metrics[name], count, state)
                if not self._module.trainer.training:
                    self.of_evaluation.add(name)
            for name, attributes in record.new_attributes.items():
                vars(metrics[name]).update(attributes | _attributes_of(metrics[name]))
            for key, logged_calls in record.logged.items():
                for turn, call in enumerate(logged_calls):
                    # With rank_zero_only, micro-batch 0 takes the place of DDP's rank 0.
                    if record is records[0] or not call.options["rank_zero_only"]:
                        calls[key, turn].append(call)
        for ((hook, name), _), alike in calls.items():
            options, value = alike[0].options, _combined(alike)
            if alike[0].is_metric:
                metric = self._module.get_submodule(options["metric_attribute"])
                metric._forward_cache, value = value, metric
            size = sum(call.batch_size for call in alike)
            # The value is the same on all ranks already.
            synced = {"sync_dist": True, "sync_dist_fn": no_sync}
            results.log(hook, name, value, **options, **synced, batch_size=size)

    def by_name(self) -> dict[str, Metric]:
        """The metrics of the module and of the callbacks."""
        layers = dict(self._module.named_modules())
        for index, callback in enumerate(self._module.trainer.callbacks):
            for name, value in (vars(type(callback)) | vars(callback)).items():
                if isinstance(value, (Metric, MetricCollection)):
                    layers.update(value.named_modules(prefix=f"callbacks[{index}].{name}"))
        for layer in layers.values():
            if isinstance(layer, MetricCollection):
                # Compute groups make members share a state after the first update, which not every
                # rank may have seen.
                layer._enable_compute_groups = layer._groups_checked = False
        return {name: layer for name, layer in layers.items() if isinstance(layer, Metric)}

    @contextlib.contextmanager
    def _with_blank_state(self, name: str, metric: Metric, record: Record) -> Iterator[None]:
        blank = self._blanks.pop((name, id(metric)), None) or _blank_state(metric)
        fresh = {"_update_count": 0, "_computed": None, "_forward_cache": None}
        known = _attributes_of(metric)
        with replaced(metric, **blank, **fresh), _resets_recorded(name, metric, record):
            yield
            state = metric.metric_state
            if metric.update_called:
                record.updates[name] = metric.update_count, state
            elif all(state[key] is blank[key] for key in blank):
                self._blanks[name, id(metric)] = blank
        # An update may set attributes that `compute` needs, as FID does with its features' type. A
        # rank without a batch must get them too.
        if new := {
            key: value
            for key, value in _attributes_of(metric).items()
            if key not in known and key not in metric._defaults and is_plain_attribute(value)
        }:
            record.new_attributes[name] = new


def _resets_recorded(
    name: str, metric: Metric, record: Record
) -> contextlib.AbstractContextManager[None]:
    """Records the program's calls of `metric.reset()`.

    `forward` calls `reset` too, but then restores the state, so those calls must not count. The
    replacements are bound methods, so that a clone of the metric gets methods of its own.
    """
    kind = type(metric)

    def reset(self: Metric) -> None:
        if self is metric:
            record.resets.append(name)
        kind.reset(self)

    def unrecorded(method: Any) -> MethodType:
        def call(self: Metric, *arguments: Any, **options: Any) -> Any:
            with replaced(self, reset=MethodType(kind.reset, self)):
                return method(self, *arguments, **options)

        return MethodType(call, metric)

    return replaced(
        metric,
        reset=MethodType(reset, metric),
        _forward_full_state_update=unrecorded(kind._forward_full_state_update),
        _forward_reduce_state_update=unrecorded(kind._forward_reduce_state_update),
    )


class _Recorder(ResultCollection):
    """Takes the place of a loop's results, and writes each call of `self.log` to a `Record`."""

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


def _can_merge(name: str, metrics: dict[str, Metric]) -> bool:
    metric, owner = metrics[name], metrics.get(name.rpartition(".")[0])
    if isinstance(metric, _WITH_HISTORY) or isinstance(owner, _WITH_HISTORY):
        return False
    return all(
        reduce in _MERGEABLE or isinstance(metric._defaults[key], list)
        for key, reduce in metric._reductions.items()
    )


def _combined(calls: list[_Logged]) -> Any:
    """Reduces the micro-batches' values of one logged name to the value of the step."""
    if len(calls) == 1 or any(call.value is None for call in calls):
        return calls[0].value
    values = torch.stack([call.value for call in calls])
    dtype = torch.promote_types(values.dtype, torch.get_default_dtype())
    meta = _meta(calls[0].options)
    if not meta.is_mean_reduction:
        return meta.reduce_fx(values.double()).to(dtype)
    sizes = values.new_tensor([call.batch_size for call in calls], dtype=torch.float64)
    return ((values.double().movedim(0, -1) * sizes).sum(-1) / sizes.sum()).to(dtype)


def _meta(options: dict[str, Any]) -> Metadata:
    return Metadata("", "", reduce_fx=options["reduce_fx"])


def _attributes_of(metric: Metric) -> dict[str, Any]:
    """The metric's attributes that are not None."""
    return {key: value for key, value in vars(metric).items() if value is not None}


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
    mark_merged(metric)


def load_state(metric: Metric, state: dict[str, Any], update_count: int) -> None:
    for key, value in state.items():
        stays_on_cpu = metric.compute_on_cpu and isinstance(value, list)
        setattr(metric, key, value if stays_on_cpu else move_data_to_device(value, metric.device))
    metric._update_count, metric._computed = update_count, None


def mark_merged(metric: Metric) -> None:
    """Every rank has the metric's whole state now, so the metric must not synchronize itself."""
    metric.distributed_available_fn = _never


def is_merged(metric: Metric) -> bool:
    return metric.distributed_available_fn is _never


def _never() -> bool:
    return False
