"""Lets all ranks stop at the same step after a signal, so that a preempted job can save first."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import NoReturn

from distinit import _core, _startup
from distinit._collectives import barrier
from distinit._core import Context, Group
from distinit._sharing import errors_shared

# A worker catches the signals for as long as this list keeps the object alive.
_for_this_worker: list[_core.StopSignals] = []


def should_stop(dist: Group, *, name: str = "") -> bool:
    """Collective. True on all ranks at once, after a signal of `stop_signals` has reached any.

    Call it once a step; then save, and end the script.
    """
    with errors_shared(dist):
        return _core.should_stop(dist, name)


def signals_of(dist: Context) -> str:
    """The signals at which the adapters save and stop."""
    return dist.options.get("stop_signals", "TERM,USR1")


@contextlib.contextmanager
def signals_caught(dist: Context) -> Iterator[None]:
    """Within the block, these signals only make `should_stop` return True."""
    caught = _core.StopSignals(signals_of(dist), os.getpid())
    try:
        yield
    finally:
        del caught


def worker_signal_catcher() -> Callable[[], None]:
    """Returns a function with which a loader's worker survives the stop signals.

    Launchers signal the workers too, and PyTorch raises if one of them dies.
    """
    return functools.partial(
        _catch_in_worker, signals_of(_startup.init_unless_done({})), os.getpid()
    )


def _catch_in_worker(signals: str, rank_process: int) -> None:
    _for_this_worker.append(_core.StopSignals(signals, rank_process))


def exit_after_saving(dist: Context, advice: str) -> NoReturn:
    """Collective. Ends the script, whose remaining lines would treat the training as finished."""
    barrier(dist, name="the last checkpoint")
    if dist.rank == 0:
        _core.notify(f"the training is unfinished; go on with {advice}")
    raise SystemExit(_core.UNFINISHED_STATUS)
