"""Stopping at a signal, as before a preemption."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import NoReturn

from distinit import _core, _startup
from distinit._collectives import barrier
from distinit._core import Context, Group
from distinit._sharing import errors_shared

_for_this_worker: list[_core.StopSignals] = []


def should_stop(dist: Group, *, name: str = "") -> bool:
    """Collective. True on all ranks at once, after a signal of `stop_signals` has reached any.

    Call it once a step; then save, and end the script.
    """
    with errors_shared(dist):
        return _core.should_stop(dist, name)


def signals_of(dist: Context) -> str:
    """Those at which the framework adapters stop."""
    return dist.options.get("stop_signals", "TERM,USR1")


@contextlib.contextmanager
def signals_caught(dist: Context) -> Iterator[None]:
    caught = _core.StopSignals(signals_of(dist), os.getpid())
    try:
        yield
    finally:
        del caught


def worker_shield() -> Callable[[], None]:
    """For a loader's workers to call. Launchers signal those too, and PyTorch fails if one dies."""
    return functools.partial(_shield, signals_of(_startup.init_unless_done({})), os.getpid())


def _shield(signals: str, rank_process: int) -> None:
    _for_this_worker.append(_core.StopSignals(signals, rank_process))


def exit_after_saving(dist: Context, advice: str) -> NoReturn:
    """Collective. The rest of the script would take the training for finished."""
    barrier(dist, name="the last checkpoint")
    if dist.rank == 0:
        _core.notify(f"the training is unfinished; go on with {advice}")
    raise SystemExit(_core.UNFINISHED_STATUS)
