"""What distinit does before and after Lightning calls the hooks of callbacks and of the module.

Lightning runs a hook on every callback, and then on the module. It has no public way to act between
a module's logging and the callbacks that read it, or after the module's `on_train_batch_end`. So
the two functions through which it calls all hooks are replaced.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningModule, callbacks
from lightning.pytorch.trainer import call

from distinit import _strict
from distinit._collectives import allgather_object
from distinit._core import Context
from distinit._patching import replaced
from distinit.lightning._collectives import LOGGING_ADVICE, RANK_ZERO_ONLY_ADVICE
from distinit.lightning._metrics import Metrics
from distinit.lightning._save_order import DeferredSaves

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_LAST_HOOKS = ("on_train_end", "on_validation_end", "on_test_end")

# Batch hooks that are known to ignore the batch. With any other hook, each rank loads micro-batch 0
# of each step besides its own. So a hook that is missing here makes training slower, but not wrong.
_IGNORING_THE_BATCH = [
    getattr(kind, hook)
    for hook in _BATCH_HOOKS
    for kind in (
        LightningModule,
        callbacks.Callback,
        callbacks.DeviceStatsMonitor,
        callbacks.LearningRateMonitor,
        callbacks.ModelCheckpoint,
        callbacks.RichProgressBar,
        callbacks.Timer,
        callbacks.TQDMProgressBar,
        callbacks.WeightAveraging,
    )
]


def has_batch_hooks(trainer: Any) -> bool:
    """Whether a hook may read the batch, so that all ranks must show it the same micro-batch."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        # DeferredSaves wraps a ModelCheckpoint's hooks on the object; its class has the real ones.
        hook_source = type(owner) if isinstance(owner, callbacks.ModelCheckpoint) else owner
        for method in (getattr(hook_source, hook) for hook in _BATCH_HOOKS):
            if getattr(method, "__func__", method) not in _IGNORING_THE_BATCH:
                return True
    return False


@contextlib.contextmanager
def hooks_watched(
    dist: Context, trainer: Any, metrics: Metrics, exit_if_signalled: Callable[[], None]
) -> Iterator[None]:
    """Checks logged values and torchmetrics around the trainer's hooks, and saves after the hooks.

    `exit_if_signalled` runs after each step's last hook. It saves and exits after a stop signal.
    """
    call_callbacks, call_module = call._call_callback_hooks, call._call_lightning_module_hook
    saves = DeferredSaves(trainer)
    # The name of each torchmetric, the object, and its number of updates before this batch hook.
    counts: list[tuple[str, Any, int]] = []

    def run_callbacks(caller: Any, hook: str, *arguments: Any, **options: Any) -> None:
        # For on_train_epoch_end, ModelCheckpoint and EarlyStopping get a call of their own, last.
        is_monitoring = options.get("monitoring_callbacks")
        if caller is trainer and (hook in _LAST_HOOKS or is_monitoring):
            _require_same_logged_values(dist, trainer)
        if caller is trainer and hook in _BATCH_HOOKS and has_batch_hooks(trainer):
            counts[:] = [
                (name, metric, metric.update_count) for name, metric in metrics.by_name().items()
            ]
        call_callbacks(caller, hook, *arguments, **options)
        if caller is trainer and is_monitoring:
            saves.run(hook)

    def run_module(caller: Any, hook: str, *arguments: Any, **options: Any) -> Any:
        result = call_module(caller, hook, *arguments, **options)
        if caller is trainer:
            while hook in _BATCH_HOOKS and counts:
                _require_no_update(dist, hook, *counts.pop())
            saves.run(hook)
            if hook == "on_train_batch_end":
                exit_if_signalled()
        return result

    with (
        replaced(call, _call_callback_hooks=run_callbacks, _call_lightning_module_hook=run_module),
        saves.deferring(),
    ):
        yield


def _require_no_update(dist: Context, hook: str, name: str, metric: Any, count: int) -> None:
    if metric.update_count > count:
        _strict.refuse(
            dist,
            f"the metric {name!r} is updated in {hook}, which sees only one of a step's"
            " micro-batches; update it in training_step",
        )


def _require_same_logged_values(dist: Context, trainer: Any) -> None:
    """Collective. Refuses a value that differs between ranks, before a callback acts on it."""
    exempt = _names_for_rank_zero(trainer)
    logged = trainer.callback_metrics.items()
    # The values are compared as text, so that NaN equals NaN.
    texts = {name: repr(value.tolist()) for name, value in logged if name not in exempt}
    first: dict[str, str] = {}
    for theirs in allgather_object(dist, texts, name="metrics"):
        for name, value in theirs.items():
            if first.setdefault(name, value) != value:
                _strict.refuse(
                    dist,
                    f"the metric {name!r} differs between ranks, so checkpoints and early stopping"
                    f" would depend on their number; {LOGGING_ADVICE}. {RANK_ZERO_ONLY_ADVICE}",
                    on_all_ranks=True,
                )


def _names_for_rank_zero(trainer: Any) -> set[str]:
    """The names under which Lightning reports what was logged with `rank_zero_only`."""
    training = trainer.fit_loop.epoch_loop
    return {
        name
        for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop)
        for result in loop._results.values()
        if result.meta.sync.rank_zero_only
        for on_step in (False, True)
        for name in loop._results._forked_name(result, on_step)
    }
