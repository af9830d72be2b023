"""Checks and redirects the collectives of `torch.distributed` inside a micro-batch.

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

from distinit import _core, _log, _strict
from distinit._core import Context, Group
from distinit._errors import bad_input
from distinit._patching import wrap
from distinit.torch import _internals
from distinit.torch._backend import FROM_CPP, Backend, Collectives

# For each method of `ProcessGroup`, the method of `Collectives` that does the same. An empty name
# means that there is none.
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

# The process groups that another thread uses, as an asynchronous checkpoint does. Their counts of
# operations say nothing about a micro-batch.
_used_by_other_threads: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def watch_collectives(dist: Context) -> None:
    """Wraps the methods of `ProcessGroup`, once."""
    if not torch.distributed.is_available():
        return
    kind = torch.distributed.ProcessGroup
    for name in _METHODS:
        if hasattr(kind, name):
            wrap(kind, name, _watcher_of(dist, name))


@contextlib.contextmanager
def evaluating(group: Group) -> Iterator[None]:
    """Refuses collectives in one batch of an evaluation that the ranks of `group` share."""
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
    """How many collectives and compiled graphs PyTorch has started, which no hook reports."""

    # The count for each process group.
    collectives: dict[Any, int]
    compiled_graphs: int

    @classmethod
    def so_far(cls) -> "Activity":
        # Our back end keeps no count, and checks each call itself.
        collectives = {
            group: _internals.collective_count(group, ignored_backend=Backend)
            for group in _internals.process_groups()
            if group not in _used_by_other_threads
        }
        return cls(collectives, _internals.compiled_graph_count())

    def check_since(self, group: Group) -> None:
        """Refuses what has happened since these counts were taken, at a micro-batch's start."""
        now = self.so_far()
        for used, count in now.collectives.items():
            if count > self.collectives.get(used, 0):
                ranks = torch.distributed.get_process_group_ranks(used)
                with _log.warnings_deferred():
                    _core.check_collective_in_micro_batch(ranks, FROM_CPP, is_in_backward=False)
        if now.compiled_graphs > self.compiled_graphs and _internals.has_dynamic_shapes():
            _strict.refuse(
                group,
                "torch.compile has met a second shape, and now picks its kernels by the shapes that"
                " this rank has seen, so the bits would depend on the number of ranks; pad to one"
                " shape, or pass dynamic=False",
            )


def check_collective(dist: Context, call: str) -> None:
    """Checks a collective of all ranks inside a micro-batch. `call` names it in the error."""
    if _core.is_in_micro_batch():
        with _log.warnings_deferred():
            _core.check_collective_in_micro_batch(
                list(range(dist.size)), call, is_in_backward=False
            )


def _watcher_of(dist: Context, name: str) -> Callable[..., Any]:
    training_thread = threading.get_ident()

    def method(stock: Callable[..., Any], group: Any, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != training_thread:
            _used_by_other_threads.add(group)
        if not _core.is_in_micro_batch():
            return stock(group, *arguments, **options)
        ranks = torch.distributed.get_process_group_ranks(group)
        call = f"torch.distributed's {name}"
        # The check is false for a call from another thread outside a backward pass, and for a group
        # without the step's other ranks, as in tensor parallelism. It raises for a refused call.
        if not _core.check_collective_in_micro_batch(ranks, call, _internals.is_in_backward_pass()):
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
