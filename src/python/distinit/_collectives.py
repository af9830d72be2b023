"""The collectives that are not sums. `name` tells one call from another, in checks and messages."""

import pickle
import traceback
from collections.abc import Callable
from typing import TypeVar

from distinit import _arrays, _core
from distinit._arrays import Array
from distinit._core import Context, ErrorKind
from distinit._errors import Error, printable

_Value = TypeVar("_Value")


def barrier(dist: Context, *, name: str = "") -> None:
    """Collective. Returns once every rank has called it."""
    _core.barrier(dist, name)


def broadcast(dist: Context, values: Array, root: int = 0, *, name: str = "") -> None:
    """Collective. Copies `root`'s values over every other rank's, which must be as many."""
    with _arrays.writable_on_host(values) as host:
        _core.broadcast(dist, host, root, name)


def broadcast_object(dist: Context, value: _Value, root: int = 0, *, name: str = "") -> _Value:
    """Collective. Returns `root`'s value, which travels as a pickle."""
    sent = _core.broadcast_bytes(
        dist, pickle.dumps(value) if dist.rank == root else b"", root, name
    )
    return value if dist.rank == root else pickle.loads(sent)


def on_every_rank(dist: Context, work: Callable[[], object], *, name: str = "") -> None:
    """Collective. Runs `work`, which makes no collective call. If it raises anywhere, all do."""
    try:
        work()
    except Error as error:
        _core.share_failure(dist, printable(str(error)) or "an error", error.kind, name)
    except Exception as error:
        text = "".join(traceback.format_exception(error)).rstrip()
        _core.share_failure(dist, printable(text), ErrorKind.system, name)
    else:
        _core.share_failure(dist, "", ErrorKind.system, name)


def on_rank_zero(dist: Context, work: Callable[[], object], *, name: str = "") -> None:
    """Collective. Runs `work` on rank 0 while the others wait. If it raises, all do."""
    on_every_rank(dist, work if dist.rank == 0 else lambda: None, name=name or "on_rank_zero")
