"""Horovod's process sets, as groups of the job."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from distinit import _core
from distinit._collectives import allgather_object
from distinit._core import Context
from distinit.horovod._negotiation import Negotiator


class ProcessSet:
    """Ranks that run collectives together, from a list or a communicator of mpi4py.

    Pass it to `init` or `add_process_set`. Until then, its methods return None.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        self._negotiator: Negotiator | None = None
        self._optimizer_numbers = itertools.count(1)
        if hasattr(ranks_or_comm, "py2f"):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(
                f"a ProcessSet cannot be made of {ranks_or_comm!r}; pass a list of ranks, or a"
                " communicator of mpi4py"
            ) from None

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks or [])

    def rank(self) -> int | None:
        """This rank's number in the set. A `root_rank`, however, is a rank of the whole job."""
        if self.process_set_id is not None and self._negotiator is None:
            raise bad_value(f"this rank is no member of {self}; ask included() first")
        return None if self._negotiator is None else self._negotiator.group.rank

    def included(self) -> bool | None:
        return None if self.process_set_id is None else self._negotiator is not None

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks},"
            f" mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])

_dist: Context | None = None
# For each registered set, its ranks by id. A set has several ids if it was made from a split
# communicator, since each part of that communicator is a set of its own.
_registered: dict[ProcessSet, dict[int, list[int]]] = {}


def bad_value(message: str) -> ValueError:
    """Horovod's error for a bad argument, which only the calling rank raises."""
    return ValueError(_core.with_own_name(message))


def is_initialized() -> bool:
    return _dist is not None


def context() -> Context:
    if _dist is None:
        raise ValueError("Horovod has not been initialized; call hvd.init() first")
    return _dist


def negotiator_of(process_set: ProcessSet) -> Negotiator:
    context()
    if process_set.process_set_id is None:
        raise bad_value(f"{process_set} is not registered; pass it to init() or add_process_set()")
    if process_set._negotiator is None:
        raise bad_value(f"this rank is no member of {process_set}; ask included() first")
    return process_set._negotiator


def begin(dist: Context, process_sets: Sequence[ProcessSet]) -> None:
    global _dist
    _dist = dist
    global_process_set.ranks = list(range(dist.size))
    for process_set in (global_process_set, *process_sets):
        if process_set.process_set_id is None:
            add_process_set(process_set)


def end() -> None:
    global _dist
    for process_set in list(_registered):
        _unregister(process_set)
    _dist = None


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Collective for the whole job. No registered set may have the same ranks."""
    dist = context()
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.mpi_comm is not None:
        added.ranks = sorted(added.mpi_comm.allgather(dist.rank))
    own_part = added.ranks or []
    by_rank = allgather_object(dist, own_part, name="add_process_set")
    parts = sorted(map(list, set(map(tuple, by_rank))))
    if added.mpi_comm is None and len(parts) > 1:
        raise bad_value(f"the ranks add different process sets, {parts}; add each on all ranks")
    taken = {set_id: ranks for sets in _registered.values() for set_id, ranks in sets.items()}
    for ranks in parts:
        if not ranks or len(set(ranks) & set(range(dist.size))) < len(ranks):
            raise bad_value(
                f"a process set cannot have the ranks {ranks}; list some of 0 to {dist.size - 1},"
                " each once"
            )
        if ranks in taken.values():
            raise bad_value(f"a process set of the ranks {ranks} exists already; use that one")

    free_ids = list(itertools.islice((n for n in itertools.count() if n not in taken), len(parts)))
    added.process_set_id = free_ids[parts.index(own_part)]
    group = dist.split(added.process_set_id if dist.rank in own_part else None, name="process set")
    added._negotiator = Negotiator(group, own_part) if group else None
    _registered[added] = dict(zip(free_ids, parts, strict=True))
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank calls this. Returns False for the global set, and for an unregistered one."""
    context()
    if process_set is global_process_set or process_set not in _registered:
        return False
    _unregister(process_set)
    return True


def _unregister(process_set: ProcessSet) -> None:
    if process_set._negotiator:
        process_set._negotiator.finish()
    del _registered[process_set]
    process_set.process_set_id = process_set._negotiator = None
