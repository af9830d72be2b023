"""Refuses a logged value that differs between ranks, before a callback acts on it."""

import contextlib
from typing import Any

from lightning.pytorch.trainer import call

from distinit import _strict
from distinit._collectives import allgather_object
from distinit._core import Context
from distinit._patching import replaced, require_attributes
from distinit.lightning._collectives import FOR_ONE_RANK, REMEDY

_LAST_HOOKS = ("on_train_end", "on_validation_end", "on_test_end")


def metrics_compared(dist: Context, trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Lightning has no public hook between a module's logging and the callbacks that read it."""
    require_attributes(call, "_call_callback_hooks")
    stock = call._call_callback_hooks

    def call_hooks(caller: Any, hook: str, *arguments: Any, **options: Any) -> None:
        if caller is trainer and (hook in _LAST_HOOKS or options.get("monitoring_callbacks")):
            _compare(dist, trainer)
        stock(caller, hook, *arguments, **options)

    return replaced(call, _call_callback_hooks=call_hooks)


def _compare(dist: Context, trainer: Any) -> None:
    exempt = _names_for_rank_zero(trainer)
    metrics = trainer.callback_metrics.items()
    own = {name: repr(value.tolist()) for name, value in metrics if name not in exempt}
    first: dict[str, str] = {}
    for theirs in allgather_object(dist, own, name="metrics"):
        for name, value in theirs.items():
            if first.setdefault(name, value) != value:
                _strict.refuse_together(
                    dist,
                    f"the metric {name!r} differs between ranks, so checkpoints and early stopping"
                    f" would depend on their number; {REMEDY}. {FOR_ONE_RANK}",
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
