"""The option `spot_check`: a second rank computes a micro-batch again, to find faulty hardware.

The owner is the rank whose first micro-batch of the step is checked, and the checker repeats it
before its own. If their gradients differ, both repeat it once more, and so does a third rank. A
result on which two ranks agree shows that the program repeats, and so shows who is wrong.
"""

import io
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from distinit import _core
from distinit._collectives import allgather_object, broadcast_object, on_rank_zero
from distinit._core import ErrorKind, Group
from distinit._errors import Error, bad_input
from distinit._sharing import errors_shared
from distinit.torch import _dealing
from distinit.torch._rank import device
from distinit.torch._spot_check_record import Record

# For each parameter's name, the fingerprints of the gradients that one micro-batch has given it.
Result = dict[str, list[str]]
_NAME = "the spot check"


class Place(NamedTuple):
    """Where a rank computes."""

    job_rank: int
    node: int
    host: str
    gpu: str
    # Its name in the record, which must outlast a change in the number of ranks.
    device: str

    def __str__(self) -> str:
        return f"rank {self.job_rank} ({self.host}{', ' * bool(self.gpu)}{self.gpu})"


@dataclass
class Check:
    """The check of one step. Its ranks are those of the group."""

    step: int
    leaf: int
    owner: int
    checker: int
    third: int | None
    # The micro-batch's input as it was before the owner's code saw it.
    saved_input: bytes


class SpotChecker:
    """Plans and judges one driver's checks. All methods are collective."""

    def __init__(self, group: Group, module: torch.nn.Module, interval: int) -> None:
        dist = _core.context_of(group)
        gpu = dist.gpus[0].uuid if device(dist).type == "cuda" else ""
        name = f"{dist.host} {gpu or dist.local_rank}"
        own = Place(dist.rank, dist.node_rank, dist.host, gpu, name)
        self._places = allgather_object(group, own, name=_NAME)
        self._group = group
        self._module = module
        self._interval = interval
        self._has_begun = False
        self._record: Record

    def plan(self, step: int, work: Mapping[int, Any]) -> Check | None:
        """`work` has the input of each of this rank's micro-batches, by leaf."""
        group = self._group
        if not self._has_begun:
            self._has_begun = True
            on_rank_zero(group, lambda: self._open_record(step), name=_NAME)
        if (step + 1) % self._interval != 0:
            return None
        first_leaves = allgather_object(group, min(work, default=None), name=_NAME)
        working = [rank for rank, leaf in enumerate(first_leaves) if leaf is not None]
        if not working:
            return None
        nodes = [place.node for place in self._places]
        owner, checker, third = choose_ranks(step // self._interval, working, nodes)
        leaf = first_leaves[owner]
        assert leaf is not None
        with errors_shared(group):
            own = _serialized_input(leaf, work[leaf]) if group.rank == owner else b""
        saved_input = broadcast_object(group, own, owner, name=_NAME)
        return Check(step, leaf, owner, checker, third, saved_input)

    def input_of(self, check: Check) -> Any:
        """A new copy of the micro-batch's input. This does not communicate."""
        return _dealing.deserialized(self._group, io.BytesIO(check.saved_input))[check.leaf]

    def passes(self, check: Check, own_results: list[Result]) -> bool:
        """`own_results` are those of this rank's computations of the micro-batch so far."""
        first, *others = (item for items in self._gather(own_results) for item in items)
        if any(other != first for other in others):
            return False
        # A rank that has only agreed with itself may be wrong in the same way each time.
        ranks = (check.owner, check.checker) if check.owner != check.checker else ()
        devices = [self._places[rank].device for rank in ranks]
        on_rank_zero(self._group, lambda: self._record.note_pass(devices, check.step), name=_NAME)
        return True

    def fail(self, check: Check, own_results: list[Result]) -> None:
        """Raises the verdict on all ranks, once the repeats after a mismatch have run."""
        results = {rank: items for rank, items in enumerate(self._gather(own_results)) if items}

        def raise_verdict() -> None:
            raise Error(self._verdict(check, results), ErrorKind.divergence)

        on_rank_zero(self._group, raise_verdict, name=_NAME)

    def _gather(self, own_results: list[Result]) -> list[list[Result]]:
        return allgather_object(self._group, own_results, name=_NAME)

    def _open_record(self, step: int) -> None:
        self._record = Record(self._module, step)
        self._record.note_devices([place.device for place in self._places])

    def _verdict(self, check: Check, results: Mapping[int, list[Result]]) -> str:
        first, *others = (item for items in results.values() for item in items)
        other = next(item for item in others if item != first)
        name = next(key for key in first | other if first.get(key) != other.get(key))
        finding = (
            f"the spot check of step {check.step} got different gradients of {name!r} for"
            f" micro-batch {check.leaf}"
        )
        suspects = find_suspects(results)
        if not suspects:
            return (
                f"{finding}. The program is not deterministic: that micro-batch does not repeat,"
                " so no hardware is to blame. Let it depend only on the model, its batch and the"
                " seeded generators. distinit check --torch finds the line that does not"
            )
        places = [self._places[rank] for rank in suspects]
        since = min(self._record.unchecked_since(place.device) for place in places)
        renamed = self._record.set_aside_checkpoints_after(since)
        # The advice gets its own line, since a restart compares the first lines of two failures.
        advice = f"Resume from a checkpoint that has taken at most {since} steps"
        if renamed:
            advice += f"; the later ones were renamed, as to {str(renamed[-1])!r}"
        if len(places) > 1:
            return (
                f"{finding}. Either {places[0]} or {places[1]} computes wrongly, and no third rank"
                f" can decide. Their results are unchecked since step {since}.\n  {advice}"
            )
        _core.report_faulty_rank(places[0].job_rank, places[0].gpu)
        return (
            f"{places[0]} computes wrongly: {finding}, and the other ranks agree. Its results are"
            f" unchecked since step {since}.\n  {advice}"
        )


def _serialized_input(leaf: int, work: Any) -> bytes:
    try:
        return _dealing.serialized({leaf: work})
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise bad_input(
            f"spot_check must send a batch to another rank, and cannot pickle it ({error}); define"
            " its class at the top level of a module, or turn spot_check off"
        ) from error


def choose_ranks(
    check_number: int, working: Sequence[int], nodes: Sequence[int]
) -> tuple[int, int, int | None]:
    """Returns the owner, the checker and the third rank. `nodes` has the host of each rank.

    All ranks take turns: one that is `working` as the owner, and an idle one as the checker. The
    three ranks are on different hosts if possible.
    """
    round_number, turn = divmod(check_number, len(nodes))
    # The offset changes after each round, so that the pairs change too.
    offset = turn + round_number

    def next_rank(*taken: int, among: Sequence[int] = range(len(nodes))) -> int | None:
        free = [rank for rank in among if rank not in taken]
        for avoided in (taken, taken[:1], ()):
            hosts = {nodes[rank] for rank in avoided}
            if choices := [rank for rank in free if nodes[rank] not in hosts]:
                return choices[offset % len(choices)]
        return None

    owner = turn if turn in working else next_rank(turn, among=working)
    assert owner is not None
    checker = next_rank(owner) if owner == turn else turn
    return (owner, owner, None) if checker is None else (owner, checker, next_rank(owner, checker))


def find_suspects(results: Mapping[int, list[Result]]) -> list[int]:
    """The rank that is wrong, or two of which one is. It is empty if the program is to blame."""
    for rank, items in results.items():
        others = [item for other in results.keys() - {rank} for item in results[other]]
        for agreed in (item for item in items if item in others):
            wrong = [other for other, own in results.items() if own != [agreed] * len(own)]
            return wrong if len(wrong) == 1 else []
    repeats = all(items == items[:1] * len(items) for items in results.values())
    return list(results) if repeats and len(results) == 2 else []
