"""Collectives of `torch.distributed` inside a micro-batch.

The library refuses them, unless every rank has exactly one micro-batch. Then they run on distinit's
collectives, whose order of additions is fixed, and which name a rank that is late. The usual
functions of `torch.distributed` end in a method of `ProcessGroup`, however they were imported, so
those methods are wrapped. Outside a micro-batch they are unchanged. Functional and compiled
collectives start in C++, and are noticed afterwards by the default group's count of operations.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed

from distinit import _core, _log
from distinit._core import Context, Group
from distinit._errors import bad_input
from distinit.torch import _compilation
from distinit.torch._backend import Collectives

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

    collectives: int
    compiled_graphs: int

    @classmethod
    def so_far(cls) -> "Activity":
        return cls(_collectives_so_far(), _compilation.graphs_so_far())

    def check_since(self, group: Group) -> None:
        """At the end of a micro-batch that began with these counts, and that `group` shares."""
        now = self.so_far()
        if now.collectives > self.collectives:
            check_collective(_core.context_of(group), "a functional or compiled collective")
        if now.compiled_graphs > self.compiled_graphs:
            _compilation.require_static_shapes(group)


def _collectives_so_far() -> int:
    """On the default group. The back end "distinit" keeps no count, and checks each call itself."""
    c10d = torch.distributed
    if c10d.is_available() and c10d.is_initialized() and c10d.get_backend() in ("gloo", "nccl"):
        return int(c10d.group.WORLD._get_sequence_number_for_group())
    return 0


def check_collective(dist: Context, call: str) -> None:
    """Refuses a collective of the whole job under the name by which the user knows it."""
    if _core.is_in_micro_batch():
        with _log.warnings_deferred():
            _core.check_collective_in_micro_batch(list(range(dist.size)), call, False)


def _watched(dist: Context, name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(group: Any, *arguments: Any, **options: Any) -> Any:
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
