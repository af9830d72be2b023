"""Agrees on one order for named operations, which the ranks may submit in different orders.

A rank takes part in rounds for as long as it has pending requests. In a round, the ranks exchange
their requests. They then start the operations that all of them have submitted, in rank 0's order.
A round is a collective, so it ends only when every rank has a request. Nothing could start earlier.
"""

import array
import hashlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from distinit import _continuations, _core, _startup
from distinit._collectives import allgather_object_async
from distinit._core import ErrorKind, Group
from distinit._errors import Error
from distinit._in_order import InOrder, OrderedWork
from distinit._reductions import allreduce_async
from distinit._work import Work

_Result = TypeVar("_Result")

_ROUND_NAME = "Horovod: what to start next"
_LONGEST_PAUSE_SECONDS = 0.05
_SECONDS_UNTIL_WARNING = 60
_MOST_ITEMS_LISTED = 8


class Handle(Generic[_Result]):
    """What an `_async` call returns, for `poll` and `synchronize`."""

    def __init__(
        self, group: Group, details: str, start: Callable[[], OrderedWork[_Result]]
    ) -> None:
        self._group = group
        self.details = details
        self.submitted = time.monotonic()
        self._start: Callable[[], OrderedWork[_Result]] | None = start
        self._outcome: OrderedWork[_Result] | Exception | None = None

    def start(self) -> None:
        assert self._start is not None
        try:
            self.settle(self._start())
        except Exception as error:
            self.settle(error)

    def settle(self, outcome: OrderedWork[_Result] | Exception) -> None:
        self._start, self._outcome = None, outcome

    def test(self) -> bool:
        """Whether the operation has ended. An error counts as an end, and only `wait` raises it."""
        _continuations.resume(blocking=False)
        if isinstance(self._outcome, OrderedWork):
            return self._outcome.has_ended()
        return self._outcome is not None

    def wait(self) -> _Result:
        _continuations.wait_until(lambda: self._outcome is not None, self._group)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome.wait()


class _Request(NamedTuple):
    """What a rank tells the others about a pending operation. `age` is in seconds."""

    details: str
    age: float


class Negotiator:
    """Runs the rounds of one process set, and starts its operations.

    Nothing else may make collective calls on `group`. `ranks` are its members' ranks in the job.
    """

    def __init__(self, group: Group, ranks: list[int]) -> None:
        self.group = group
        self.started = InOrder()
        self._ranks = ranks
        self._timeout_seconds = _startup.limit_of(_core.context_of(group), "collective_timeout")
        self._unnamed = itertools.count(1)
        self._lock = threading.Lock()
        self._pending: dict[str, Handle[Any]] = {}
        self._is_running = False
        self._warned: set[str] = set()

    def submit(
        self,
        kind: str,
        name: str | None,
        details: str,
        start: Callable[[str], OrderedWork[_Result]],
    ) -> Handle[_Result]:
        """Calls `start` with the operation's title, on any thread, if all ranks give equal details.

        Operations without a name pair up in order, whatever their kind.
        """
        _core.refuse_in_child(kind)
        with self._lock:
            title = f"{kind} {name!r}" if name else f"unnamed operation {next(self._unnamed)}"
            if title in self._pending:
                raise ValueError(
                    _core.with_own_name(
                        f"{title} is still waiting for other ranks; synchronize it first, or give"
                        " this one another name"
                    )
                )
            handle = Handle(self.group, f"{kind}{details}", lambda: start(title))
            self._pending[title] = handle
            if self._is_running:
                _core.wake()  # It ends a pause between two rounds.
            else:
                self._is_running = True
                _continuations.start(self._run())
        return handle

    def finish(self) -> None:
        """Waits until all that was submitted has started."""
        _continuations.wait_until(lambda: not self._is_running, self.group)

    def _run(self) -> _continuations.Continuation:
        while True:
            with self._lock:
                pending = dict(self._pending)
                if not pending:
                    self._is_running = False
                    return
            try:
                yield from self._round(pending)
            except Error as error:
                # The job's error does not name the pending operations. Two ranks report them,
                # because one of the two may be the rank that has failed.
                if self.group.rank < 2:
                    _core.alert(f"it had submitted {_listed(pending)}")
                for title in pending.keys() & self._pending.keys():
                    self._take(title).settle(error)
            except BaseException:
                # A signal handler has raised here, and the round is lost.
                self._is_running = False
                for title in list(self._pending):
                    self._take(title).settle(Error(f"{title} was interrupted"))
                raise

    def _round(self, pending: dict[str, Handle[Any]]) -> _continuations.Continuation:
        # Usually all ranks have the same requests, and comparing a hash of them is enough. One
        # "max" over the hash and its complement gives both the highest and the lowest hash.
        text = repr([(title, handle.details) for title, handle in pending.items()])
        digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
        bounds = array.array("Q", digest + bytes(255 - byte for byte in digest))
        highest, inverse_of_lowest = yield from _result_of(
            allreduce_async(self.group, bounds, "max", name=_ROUND_NAME)
        )
        if highest ^ inverse_of_lowest == 2**64 - 1:
            for title in pending:
                self._take(title).start()
            return

        now = time.monotonic()
        requests = {
            title: _Request(item.details, now - item.submitted) for title, item in pending.items()
        }
        by_rank = yield from _result_of(
            allgather_object_async(self.group, requests, name=_ROUND_NAME)
        )
        by_title: dict[str, dict[int, _Request]] = defaultdict(dict)
        for rank, theirs in zip(self._ranks, by_rank, strict=True):
            for title, request in theirs.items():
                by_title[title][rank] = request
        for title, submitted in by_title.items():
            self._decide(title, submitted)

        # If none of this rank's requests could start, it pauses until it has a new one, or for a
        # time that grows with the age of its newest request.
        if all(self._pending.get(title) is handle for title, handle in pending.items()):
            youngest = min(request.age for request in requests.values())
            resume = time.monotonic() + min(youngest / 8, _LONGEST_PAUSE_SECONDS)
            while len(self._pending) == len(pending) and time.monotonic() < resume:
                yield resume

    def _decide(self, title: str, submitted: dict[int, _Request]) -> None:
        """Starts or fails an operation. All ranks see the same requests, and so decide alike."""
        if len(submitted) < self.group.size:
            return self._check_age(title, submitted)
        ranks_by_details = defaultdict(list)
        for rank, request in submitted.items():
            ranks_by_details[request.details].append(rank)
        if len(ranks_by_details) == 1:
            return self._take(title).start()
        sides = "".join(
            f"\n  {_in_words(ranks)}: {details}" for details, ranks in ranks_by_details.items()
        )
        message = f"the ranks differ in {title}{sides}\n  Give it the same arguments on all ranks."
        return self._fail(title, submitted, Error(message, ErrorKind.mismatch))

    def _check_age(self, title: str, submitted: dict[int, _Request]) -> None:
        age = max(request.age for request in submitted.values())
        if age < min(_SECONDS_UNTIL_WARNING, self._timeout_seconds / 2):
            return
        missing = [rank for rank in self._ranks if rank not in submitted]
        problem = (
            f"{title} has waited {age:.0f} s for {_in_words(missing)}, with other operations"
            " pending there; submit each name on all ranks of its process set"
        )
        if age >= self._timeout_seconds:
            self._fail(title, submitted, Error(f"timed out: {problem}", ErrorKind.timeout))
        elif self._own_rank() == min(submitted) and title not in self._warned:
            self._warned.add(title)
            _core.alert(problem)

    def _fail(self, title: str, submitted: dict[int, _Request], error: Error) -> None:
        if self._own_rank() in submitted:
            error._is_reporter = self._own_rank() == min(submitted)
            self._take(title).settle(error)

    def _own_rank(self) -> int:
        return self._ranks[self.group.rank]

    def _take(self, title: str) -> Handle[Any]:
        with self._lock:
            self._warned.discard(title)
            return self._pending.pop(title)


def _result_of(work: Work[_Result]) -> Generator[Work[Any], None, _Result]:
    while not work.test():
        yield work
    return work.wait()


def _listed(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    more = f" and {len(texts) - _MOST_ITEMS_LISTED} more" if len(texts) > _MOST_ITEMS_LISTED else ""
    return ", ".join(texts[:_MOST_ITEMS_LISTED]) + more


def _in_words(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {_listed(ranks)}"
