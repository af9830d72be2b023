"""Collectives of `torch.distributed` inside a micro-batch.

The library refuses them, unless every rank has exactly one micro-batch. Then they run on distinit's
collectives, whose order of additions is fixed, and which name a rank that is late. The usual
functions of `torch.distributed` end in a method of `ProcessGroup`, however they were imported, so
those methods are wrapped. Outside a micro-batch they are unchanged. Functional and compiled
collectives start in C++, and are noticed afterwards by each group's count of operations.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed

from distinit import _core, _log
from distinit._core import Context, Group
from distinit._errors import bad_input
from distinit.torch import _compilation
from distinit.torch._backend import FROM_CPP, Backend, Collectives

# The methods of `ProcessGroup`, and those of `Collectives` that do the same.
_METHODS = {
    name: name
    for name in vars(Collectives)
    if not name.startswith("_") and name not in ("send", "recv", "recv_anysource")
} | {
    "allgather_coalesced": "",
    # PyTorch's older names.
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}

# Their counts say nothing about a micro-batch. An asynchronous checkpoint uses such a group.
_used_by_other_threads: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def watch_collectives(dist: Context) -> None:
    if not torch.distributed.is_available():
        return
    kind = torch.distributed.ProcessGroup
    for name in _METHODS:
        if hasattr(kind, name):
            setattr(kind, name, _watched(dist, name, getattr(kind, name)))


@contextlib.contextmanager
def evaluating(group: Group) -> Iterator[None]:
    """Around one of the batches that the ranks of `group` share in an evaluation."""
    watch_collectives(_core.context_of(group))
    refusal = (
        "The ranks run different numbers of an evaluation's batches; make the call in a callback or"
        " another hook"
    )
    with contextlib.closing(_core.MicroBatchScope(group, refusal)):
        before = Activity.so_far()
        yield
        before.check_since(group)


@dataclass(frozen=True)
class Activity:
    """Counts what PyTorch does out of distinit's sight."""

    # By process group.
    collectives: dict[Any, int]
    compiled_graphs: int

    @classmethod
    def so_far(cls) -> "Activity":
        return cls(_collectives_so_far(), _compilation.graphs_so_far())

    def check_since(self, group: Group) -> None:
        """At the end of a micro-batch that began with these counts, and that `group` shares."""
        now = self.so_far()
        for used, count in now.collectives.items():
            if count > self.collectives.get(used, 0):
                ranks = torch.distributed.get_process_group_ranks(used)
                with _log.warnings_deferred():
                    _core.check_collective_in_micro_batch(ranks, FROM_CPP, False)
        if now.compiled_graphs > self.compiled_graphs:
            _compilation.require_static_shapes(group)


def _collectives_so_far() -> dict[Any, int]:
    if not torch.distributed.is_available():
        return {}
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    return {group: _count_of(group) for group in groups if group not in _used_by_other_threads}


def _count_of(group: Any) -> int:
    """A group may have one back end for the CPU, and another for GPUs."""
    count = 0
    for place in group._device_types:
        backend = group._get_backend(place)
        # Ours keeps no count, and checks each call itself.
        if not isinstance(backend, Backend):
            count += backend._get_sequence_number_for_group()
    return count


def check_collective(dist: Context, call: str) -> None:
    """Refuses a collective of the whole job under the name by which the user knows it."""
    if _core.is_in_micro_batch():
        with _log.warnings_deferred():
            _core.check_collective_in_micro_batch(list(range(dist.size)), call, False)


def _watched(dist: Context, name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    training_thread = threading.get_ident()

    @functools.wraps(stock)
    def method(group: Any, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != training_thread:
            _used_by_other_threads.add(group)
        if not _core.is_in_micro_batch():
            return stock(group, *arguments, **options)
        ranks = torch.distributed.get_process_group_ranks(group)
        is_in_backward = torch._C._current_graph_task_id() != -1
        call = f"torch.distributed's {name}"
        if not _core.check_collective_in_micro_batch(ranks, call, is_in_backward):
            return stock(group, *arguments, **options)
        if not _METHODS[name]:
            raise bad_input(f"{call} is not supported inside a micro-batch; call all_gather")
        collectives = _collectives_of(dist, tuple(ranks))
        return getattr(collectives, _METHODS[name])(*arguments, *options.values())

    return method


@functools.cache
def _collectives_of(dist: Context, ranks: tuple[int, ...]) -> Collectives:
    is_whole_job = ranks == tuple(range(dist.size))
    return Collectives(dist if is_whole_job else _core.subgroup(dist, list(ranks), "micro-batch"))
