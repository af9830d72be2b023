"""Schedules the traffic of sharded models, so that the ranks need not make the same passes.

Stock FSDP2 needs every rank to run the same units in the same order. Here a rank may have no
micro-batch, skip a layer, or generate a longer text. So the ranks meet before each transfer, and
each says what it wants: a unit's parameters, the sum of some gradients, or nothing more in this
round. All ranks then serve all requests. A rank that has finished keeps meeting until all have.

A sum needs the gradients of the whole round, so it runs once every rank has offered them or has
finished. A rank that is early waits, since it would otherwise pile up whole gradients. It goes on
only if all ranks wait for different sums.
"""

import contextlib
import enum
import functools
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distinit import _arrays, _core, _shard_origins
from distinit._core import Group, Mode
from distinit._errors import bad_input
from distinit._sharing import errors_shared
from distinit.torch._sharding import units
from distinit.torch._sharding.units import Unit


class SumKey(NamedTuple):
    """Names one sum of a step. Each rank derives it from its own micro-batch alone."""

    unit: int
    # Counts the backward passes through the unit within one micro-batch.
    backward_pass: int
    # The index of the gradients' type among the summable ones.
    dtype: int


class _RequestKind(enum.IntEnum):
    GATHER = 0
    SUM = 1
    NOTHING = 2


class _Outcome(NamedTuple):
    """What a meeting has achieved."""

    has_served: bool
    have_all_finished: bool


# A kind and a `SumKey`, of which a gather uses only the unit.
_REQUEST = struct.Struct("4q")
_MEETING = "a pass through a sharded model, which all ranks must join"

_exchanges: dict[Group, "Exchange"] = {}


def exchange_of(group: Group) -> "Exchange":
    if group not in _exchanges:
        _exchanges[group] = Exchange(group)
    return _exchanges[group]


@contextlib.contextmanager
def serving(group: Group) -> Iterator[None]:
    """Lets each rank call the group's sharded models as it likes. All leave the block together.

    It is collective once `fully_shard` has been called on these ranks, and otherwise does nothing.
    """
    counts = _shard_origins.unit_counts
    if not counts or tuple(_core.job_ranks_of(group)) not in counts:
        yield
        return
    with exchange_of(group).serving():
        yield


class Exchange:
    """Moves the parameters and gradients of all models that are sharded over one group."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._is_serving = False
        # Collective. The open step sets it, to add each sum's round once that is complete.
        self.add_round: Callable[[SumKey], None] | None = None
        self._offering_ranks: dict[SumKey, set[int]] = defaultdict(set)

    def attach(self, module: torch.nn.Module) -> list[Unit]:
        """Takes over the module's units for good. Does not communicate."""
        attached = []
        for path, fsdp_group in units.fsdp_groups_in(module).items():
            unit = units.unit_of(fsdp_group)
            if unit is None or self._units.get(unit.number) is not unit:
                if problem := units.problem_with(self._group, fsdp_group):
                    raise bad_input(f"fully_shard of {path or 'the model'!r} {problem}")
                unit = self._take_over(fsdp_group)
            unit.is_trained = True
            attached.append(unit)
        return attached

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Borrows the units of any other model on these ranks, such as a teacher, for one round."""
        if self._is_serving:
            # An idle rank does not reach this inner block, and the outer one serves it.
            yield
            return
        borrowed = [
            self._take_over(fsdp_group)
            for fsdp_group in list(_shard_origins.origins)
            if not units.unit_of(fsdp_group) and not units.problem_with(self._group, fsdp_group)
        ]
        self._is_serving = True
        try:
            yield
            self.finish_round()
        finally:
            self._is_serving = False
            for unit in borrowed:
                if not unit.is_trained:
                    unit.detach()
                    del self._units[unit.number]

    def offer(self, key: SumKey) -> None:
        """Collective. Says that this rank's gradients for that sum are ready, and waits for it."""
        while self._meet(_RequestKind.SUM, key).has_served and key in self._offering_ranks:
            pass

    def finish_round(self) -> None:
        """Collective. Frees what was gathered, and serves the others until all have finished."""
        # The ranks that have run the model must end with the same layers as those that have not.
        for unit in list(self._units.values()):
            unit.reshard()
        while not self._meet(_RequestKind.NOTHING, SumKey(0, 0, 0)).have_all_finished:
            pass

    def forget_round(self) -> None:
        self.add_round = None
        self._offering_ranks.clear()

    def _take_over(self, fsdp_group: Any) -> Unit:
        unit = Unit(self._group, fsdp_group, self._request_gather)
        self._units[unit.number] = unit
        return unit

    def _request_gather(self, unit: Unit, output: Tensor, own_part: Tensor) -> None:
        # The library needs an input that does not lie in the output.
        self._meet(_RequestKind.GATHER, SumKey(unit.number, 0, 0), (output, own_part.clone()))

    def _meet(
        self, kind: _RequestKind, key: SumKey, buffers: tuple[Tensor, Tensor] | None = None
    ) -> _Outcome:
        """Serves one request of every rank."""
        meet = functools.partial(self._exchange_and_serve, kind, key, buffers)
        return _core.call_exempt_from_micro_batch(meet)

    def _exchange_and_serve(
        self, own_kind: _RequestKind, own_key: SumKey, buffers: tuple[Tensor, Tensor] | None
    ) -> _Outcome:
        group, wanted_units, finished = self._group, set(), set()
        with errors_shared(group), torch.no_grad():
            own = _REQUEST.pack(own_kind, *own_key)
            requests = _core.allgather(group, own, None, _MEETING, Mode.blocking).result_bytes()
            for rank, (kind, *key) in enumerate(_REQUEST.iter_unpack(requests)):
                if kind == _RequestKind.GATHER:
                    wanted_units.add(key[0])
                elif kind == _RequestKind.SUM:
                    self._offering_ranks[SumKey(*key)].add(rank)
                else:
                    finished.add(rank)

            complete = [
                sum_key
                for sum_key, ranks in self._offering_ranks.items()
                if len(ranks | finished) == group.size
            ]
            for sum_key in complete:
                assert self.add_round is not None
                del self._offering_ranks[sum_key]
                self.add_round(sum_key)
            for number in sorted(wanted_units):
                self._gather(number, buffers if number == own_key.unit else None)
        return _Outcome(bool(complete or wanted_units), len(finished) == group.size)

    def _gather(self, number: int, buffers: tuple[Tensor, Tensor] | None) -> None:
        """A rank that has not asked for the unit passes no buffers, and drops the result."""
        if buffers is None:
            own_part = self._units[number].own_part()
            buffers = own_part.new_empty(len(own_part) * self._group.size), own_part
        output: Any
        output, stream, copy_back = _arrays.to_overwrite(self._group, buffers[0], on_any_gpu=True)
        own_part = buffers[1].to(output.device)
        name = f"the parameters of FSDP2's unit {number}"
        # On a GPU only FSDP2's stream waits, so the transfer overlaps with another unit's work.
        mode = Mode.blocking if stream is None else Mode.asynchronous
        work = _core.allgather(self._group, own_part, stream, name, mode, output)
        work.order_on_stream(None)
        work.wait()
        copy_back()
