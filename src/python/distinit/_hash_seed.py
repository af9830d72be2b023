"""Keeps Python's hash seed fixed under the option `deterministic`.

The order of a set of strings follows that seed, which Python chooses as it starts. So a random seed
can be fixed only by restarting Python. If that is not safe, `init()` warns and a training step is
refused.
"""

import functools
import sys

from distinit import _log, _restart, _strict
from distinit._collectives import broadcast_object
from distinit._core import Context, Group

_VARIABLE = b"PYTHONHASHSEED"


def variables_for_restart() -> dict[bytes, bytes]:
    # The value cannot follow the job's seed, which is not known yet.
    return {_VARIABLE: b"0"} if _is_random() and not _reason_to_stay_random() else {}


def warn_if_random(dist: Context) -> None:
    """Collective. If rank 0's seed is random, it warns for all. Otherwise each such rank warns."""
    is_random = _is_random()
    rank_zero_warns = broadcast_object(dist, is_random, name="distinit.init")
    if not is_random or (rank_zero_warns and dist.rank != 0):
        return
    _log.warn(_describe_problem())


def require_fixed(group: Group) -> None:
    """Refuses a training step if the hash seed is random. Does not communicate."""
    if _is_random():
        _strict.refuse(group, _describe_problem())


def _describe_problem() -> str:
    return (
        "PYTHONHASHSEED was not set when Python started, so sets of strings differ in order between"
        " runs and ranks. Python was not restarted, because"
        f" {_reason_to_stay_random() or _restart.reason_not_restarted}. Set PYTHONHASHSEED=0, or"
        " start with distinit run, or with: distinit exec --mpi-program -- python ..."
    )


@functools.cache
def _is_random() -> bool:
    if not sys.flags.hash_randomization:
        return False
    seed = b"" if sys.flags.ignore_environment else _restart.first_environment().get(_VARIABLE, b"")
    return not seed.strip().isdigit()


def _reason_to_stay_random() -> str | None:
    if sys.flags.ignore_environment:
        return "-E and -I ignore the variable"
    return "it was set to 'random'" if _restart.first_environment().get(_VARIABLE) else None
