"""The collectives that do no arithmetic.

`name` identifies a call in error messages, and in the check that all ranks make the same call. The
blocking and the asynchronous form of a collective share one private function, which takes a `Mode`.
"""

import io
import operator
import pickle
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from distinit import _arrays, _core
from distinit._arrays import Array
from distinit._core import ErrorKind, Group, Mode
from distinit._errors import Error, bad_input, printable
from distinit._sharing import errors_shared, require_group, run_async, run_blocking
from distinit._work import Work

_Value = TypeVar("_Value")


def barrier(dist: Group, *, name: str = "") -> None:
    """Collective. Returns once every rank has called it."""
    with errors_shared(dist):
        _core.barrier(dist, name, Mode.blocking)


def barrier_async(group: Group, *, name: str = "") -> Work[None]:
    """Starts `barrier`."""
    return run_async(group, lambda mode: Work(_core.barrier(group, name, mode), lambda: None))


def broadcast(dist: Group, values: Array, root: int = 0, *, name: str = "") -> None:
    """Collective. Copies `root`'s values to every other rank. All must pass as many values."""
    run_blocking(dist, partial(_broadcast, dist, values, root, name))


def broadcast_async(group: Group, array: Array, root: int = 0, *, name: str = "") -> Work[Array]:
    """Starts `broadcast`."""
    return run_async(group, partial(_broadcast, group, array, root, name))


def broadcast_object(dist: Group, value: _Value, root: int = 0, *, name: str = "") -> _Value:
    """Collective. Returns `root`'s value, which travels as a pickle."""
    with errors_shared(dist):
        pickled = pickle.dumps(value) if dist.rank == root else b""
        sent = _core.broadcast_bytes(dist, pickled, root, name)
    return value if dist.rank == root else pickle.loads(sent)


def allgather(group: Group, array: Array, *, name: str = "") -> Array:
    """Collective. Returns all ranks' arrays, joined in rank order along the first dimension.

    Ranks may differ in the length of that dimension only. A 0-d array counts as one of length 1.
    """
    return run_blocking(group, partial(_allgather, group, array, name))


def allgather_async(group: Group, array: Array, *, name: str = "") -> Work[Array]:
    """Starts `allgather`."""
    return run_async(group, partial(_allgather, group, array, name))


def allgather_object(group: Group, value: _Value, *, name: str = "") -> list[_Value]:
    """Collective. Returns every rank's value, by rank. They travel as pickles."""
    return run_blocking(group, partial(_allgather_object, group, value, name))


def allgather_object_async(group: Group, value: _Value, *, name: str = "") -> Work[list[_Value]]:
    """Not part of the public API."""
    return run_async(group, partial(_allgather_object, group, value, name))


def alltoall(
    group: Group, array: Array, counts: Iterable[int] | None = None, *, name: str = ""
) -> Array:
    """Collective. Sends the first `counts[0]` rows to rank 0, the next `counts[1]` to rank 1, etc.

    Returns the rows that came to this rank, in rank order. Without `counts` the parts are equal.
    """
    return run_blocking(group, partial(_alltoall, group, array, counts, name))


def alltoall_async(
    group: Group, array: Array, counts: Iterable[int] | None = None, *, name: str = ""
) -> Work[Array]:
    """Starts `alltoall`."""
    return run_async(group, partial(_alltoall, group, array, counts, name))


def on_every_rank(dist: Group, work: Callable[[], object], *, name: str = "") -> None:
    """Collective. Runs `work`, which makes no collective call. If it raises anywhere, all do."""
    require_group(dist)
    _core.refuse_in_child(name or "on_every_rank")
    try:
        work()
    except Error as error:
        # `work` has made a collective call, which failed. The other ranks have raised the same
        # error, and will not come to this call.
        if error._is_reporter is not None:
            raise
        _core.share_failure(dist, printable(str(error)) or "an error", error.kind, name)
    except Exception as error:
        text = "".join(traceback.format_exception(error)).rstrip()
        _core.share_failure(dist, printable(text), ErrorKind.system, name)
    else:
        _core.share_failure(dist, "", ErrorKind.system, name)


def on_rank_zero(dist: Group, work: Callable[[], object], *, name: str = "") -> None:
    """Collective. Runs `work` on the group's rank 0 while the others wait. If it raises, all do."""
    require_group(dist)
    on_every_rank(dist, work if dist.rank == 0 else lambda: None, name=name or "on_rank_zero")


def result_of_rank_zero(dist: Group, work: Callable[[], _Value], *, name: str) -> _Value:
    """As `on_rank_zero`, and all ranks get the result. Not part of the public API."""
    results: list[_Value] = []
    on_rank_zero(dist, lambda: results.append(work()), name=name)
    return broadcast_object(dist, results, name=name)[0]


def _broadcast(group: Group, array: Array, root: int, name: str, mode: Mode) -> Work[Array]:
    values, stream, copy_back = _arrays.to_overwrite(group, array, on_any_gpu=True)
    return Work(_core.broadcast(group, values, stream, root, name, mode), copy_back)


def _allgather(group: Group, array: Array, name: str, mode: Mode) -> Work[Array]:
    values, stream = _arrays.to_send(group, array)
    work = _core.allgather(group, values, stream, name, mode)
    return Work(work, _arrays.result_like(array, stream, work))


def _allgather_object(group: Group, value: _Value, name: str, mode: Mode) -> Work[list[_Value]]:
    # The name keeps this call from matching an allgather of bytes.
    name = name + ", objects" if name else "objects"
    work = _core.allgather(group, pickle.dumps(value), None, name, mode)

    def unpickle() -> list[_Value]:
        pickles = io.BytesIO(work.result_bytes())
        return [pickle.load(pickles) for _ in range(group.size)]

    return Work(work, unpickle)


def _alltoall(
    group: Group, array: Array, counts: Iterable[int] | None, name: str, mode: Mode
) -> Work[Array]:
    rows = [] if counts is None else [operator.index(count) for count in counts]
    if counts is not None and not (rows and all(0 <= count < 2**63 for count in rows)):
        raise bad_input(f"alltoall: the counts cannot be {rows}; pass one from 0 up for each rank")
    values, stream = _arrays.to_send(group, array)
    work = _core.alltoall(group, values, stream, rows, name, mode)
    return Work(work, _arrays.result_like(array, stream, work))
