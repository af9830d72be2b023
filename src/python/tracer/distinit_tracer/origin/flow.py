"""Follows a difference through the operator logs of two runs, back to the event that made it.

The first event that differs is not always the origin: initial weights may be overwritten, and a
time may be summed only for a log. So each storage carries the root of its difference, and the root
that reaches a batch, a gradient or a weight is the origin. record/operators.py lists the events.
"""

import json
import linecache
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distinit_tracer.origin.sources import Program, Site

Event = dict[str, Any]

# An allocation or an earlier step's write is only a suspect, which any write that differs replaces.
# If a differing value is read from its storage, it becomes a root of the kind given here.
_ONCE_READ = {"allocation": "uninitialized", "store": "entry"}
_LINES_AROUND = 4
_MOST_CHARACTERS_PER_LINE = 300


@dataclass(frozen=True)
class Root:
    """An event that made a difference. The kind "entry" is a value from outside PyTorch."""

    kind: str
    operator: str
    site: Site | None
    step: int
    rank: int
    # Whether it is a kernel's scratch output, which may hold anything, and the event's index. The
    # root with the lowest pair wins.
    order: tuple[bool, int]
    # For a collective, how many collectives the rank had called before it.
    collective: int = 0
    source: Site | None = None


class Flow:
    """Replays one rank's events in both runs, or the events of loading one batch.

    It keeps the root of each storage that differs. An event passes the earliest root among its
    inputs on to its outputs, or becomes a root itself if its inputs agree. `result` is the root of
    the first batch, gradient or weight that differs.
    """

    def __init__(self, folders: tuple[Path, Path], rank: int, roots: dict[str, Root]) -> None:
        self._folders = folders
        self._rank = rank
        self._roots = roots
        self.result: Root | None = None
        # What this rank put into each collective, if that differed.
        self.sent: list[Root | None] = []
        self.files: set[str] = set()
        self.unseeded: set[str] = set()
        self.unseeded_sites: set[Site] = set()

    def follow(self, ours: Path, theirs: Path) -> None:
        others = {key: _comparable_part(event) for key, event in _keyed(_events_in(theirs))}
        for index, (key, event) in enumerate(_keyed(_events_in(ours))):
            other = others.get(key)
            if event["kind"] == "facts":
                self.files.update(event["files"])
                self.unseeded_sites.update(map(tuple, event["unseeded"]))
                states = (other or event)["generators"]
                self.unseeded |= {
                    name for name in states if states[name] != event["generators"].get(name)
                }
            elif self.result is None or event["kind"] == "collective":
                self._take(index, event, other)

    def _take(self, index: int, event: Event, other: Event | None) -> None:
        kind, site = event["kind"], event["site"] and tuple(event["site"])
        here = Root(kind, event["name"], site, event["step"], self._rank, (False, index))
        if kind == "batch":
            if other is not None and other["digest"] != event["digest"]:
                self.result = replace(self._in_loader(here, event, other), step=here.step)
            return
        if kind == "store":
            self._write(event["writes"], here, is_new=False)
            return
        if kind in ("allocation", "thread", "thread write"):
            for storage, *_ in event["writes"]:
                self._roots[storage] = here
            return

        inputs = self._differing(event["reads"], other["reads"] if other else None)
        known = [self._roots[storage] for storage, *_ in inputs if storage in self._roots]
        if kind == "collective":
            # Its outputs are arguments too, and hold nothing yet.
            known = [root for root in known if root.kind != "allocation"]
        root = min(known, key=lambda root: root.order, default=None)
        is_entry = inputs or other is None or other.get("arguments") != event.get("arguments")
        if root is None:
            root = replace(here, kind="entry") if is_entry else here
        elif root.kind in _ONCE_READ:
            root = replace(root, kind=_ONCE_READ[root.kind])
        elif root.kind == "thread":
            root = replace(here, kind="race", source=root.site)

        if kind == "result":
            self.result = root if inputs and other is not None else None
        elif kind == "collective":
            self.sent.append(root if inputs and (known or len(event["reads"]) == 1) else None)
            self._write(event["writes"], replace(here, collective=len(self.sent) - 1), is_new=True)
        elif kind == "view":
            if is_entry:
                self._write(event["writes"], root, is_new=False)
        else:
            outputs = self._differing(event["writes"], other["writes"] if other else None)
            if root is here and outputs and outputs[0] is not event["writes"][0]:
                root = replace(root, order=(True, index))
            self._write(outputs, root, is_new=False)

    def _differing(self, accesses: list[Any], others: list[int] | None) -> list[Any]:
        """Returns the accesses whose digests differ, and forgets storages that are equal again."""
        if others is None or len(others) != len(accesses):
            return accesses
        pairs = list(zip(accesses, others, strict=True))
        for (storage, is_whole, digest), other in pairs:
            if is_whole and digest == other:
                self._roots.pop(storage, None)
        return [access for access, other in pairs if access[2] != other]

    def _write(self, accesses: list[Any], root: Root, *, is_new: bool) -> None:
        for storage, is_whole, digest in accesses:
            before = self._roots.get(storage)
            is_replaced = is_new or (is_whole and digest is not None)
            if is_replaced or before is None or before.kind in (*_ONCE_READ, "collective"):
                self._roots[storage] = root

    def _in_loader(self, here: Root, event: Event, other: Event) -> Root:
        """The root of a batch that differs, from the events of loading it."""
        sites = {name: site and tuple(site) for name, site in event["sites"].items()}
        unknown = replace(here, kind="entry", operator="DataLoader", site=sites["loader"])
        ours = self._folders[0] / f"batch-{event['digest']}.jsonl"
        theirs = self._folders[1] / f"batch-{other['digest']}.jsonl"
        if not (ours.exists() and theirs.exists()):
            return unknown
        facts = next(_events_in(ours))
        if facts["indices"] != next(_events_in(theirs))["indices"]:
            return replace(unknown, kind="order", site=sites["order"])
        loading = Flow(self._folders, self._rank, dict(self._roots))
        loading.follow(ours, theirs)
        self.unseeded |= loading.unseeded
        self.unseeded_sites |= loading.unseeded_sites
        root = loading.result or unknown
        # Collation turns the samples into tensors, far from the code that made them.
        if root.site in (None, here.site) or root is unknown:
            site = tuple(facts["site"]) if facts["site"] else sites["loader"]
            root = replace(root, site=site)
        return replace(root, order=here.order)


def find_origin(expected: str, found: str, ranks: int) -> dict[str, Any]:
    """Takes the tracer's folders of two runs. The answer is empty if it finds no origin."""
    folders = Path(expected), Path(found)
    flows = [Flow(folders, rank, {}) for rank in range(ranks)]
    try:
        for rank, flow in enumerate(flows):
            flow.follow(*(_operator_log_of(folder, rank) for folder in folders))
    except json.JSONDecodeError:
        return {"failure": "a log of operators is cut short\nCheck that the disk is not full."}
    roots = [_sender_of(flow.result, flows) for flow in flows if flow.result is not None]
    if not roots:
        return {}
    root = min(roots, key=lambda root: (root.kind == "collective", root.step, root.rank))
    return _explained(root, flows[root.rank])


def _operator_log_of(folder: Path, rank: int) -> Path:
    process = (folder / f"process-of-rank-{rank}").read_text()
    return folder / f"operators-{process}.jsonl"


def _events_in(file: Path) -> Iterator[Event]:
    with file.open() as lines:
        yield from map(json.loads, lines)


def _sender_of(root: Root, flows: list[Flow]) -> Root:
    """A rank that only received a difference is not its origin."""
    while root.kind == "collective":
        at = root.collective
        sent = [sent for flow in flows for sent in flow.sent[at : at + 1] if sent]
        if not sent:
            break
        root = min(sent, key=lambda root: root.order)
    return root


def _explained(root: Root, flow: Flow) -> dict[str, Any]:
    """The members of the trace's `origin` line. "symptom" is a key of the table of causes."""
    program = Program(flow.files, flow.unseeded, flow.unseeded_sites)
    kind = "race" if root.kind == "thread write" else root.kind
    site, source = root.site, root.source
    if kind == "random":
        kind, source = program.source_of_seeds(site) or ("unseeded_torch", None)
    elif kind == "race":
        # The thread may not race at all, but only draw from an unseeded generator.
        found = program.source_of(source or site)
        kind, source = found if found and found[0].startswith("unseeded") else (kind, source)
    elif kind == "entry":
        kind, source = program.source_of(site) or ("outside_value", source)
    elif kind == "order":
        found = program.source_of(site)
        if found is None and "torch" in flow.unseeded:
            found = program.source_of_seeds(None)
        kind, source = found or ("sample_order", None)

    entry = None
    # The source replaces the site if the fix belongs there, or if the site is only a `def` line.
    if source is not None and (kind == "unseeded_generator" or program.is_function(site)):
        site, source, entry = source, None, site
    others = {"source": source, "entry": entry}
    sites = {"place": site} | {name: other for name, other in others.items() if other != site}
    places = {name: _place(other) for name, other in sites.items() if other is not None}
    return {"rank": root.rank, "operator": root.operator, "symptom": kind, **places}


def _place(site: Site) -> dict[str, Any]:
    file, line = site
    first = max(line - _LINES_AROUND, 1)
    lines = linecache.getlines(file)[first - 1 : line + _LINES_AROUND]
    context = [text.rstrip()[:_MOST_CHARACTERS_PER_LINE] for text in lines]
    return {"file": file, "line": line, "first_line": first, "context": context}


def _keyed(events: Iterable[Event]) -> Iterator[tuple[int, Event]]:
    """Pairs events by what and where they are, so that an extra one shifts no others."""
    counts: Counter[str] = Counter()
    for event in events:
        name = f"{event['kind']} {event.get('name')} {event.get('step')} {event.get('site')}"
        counts[name] += 1
        yield hash((name, counts[name])), event


def _comparable_part(event: Event) -> Event:
    if event["kind"] in ("facts", "batch"):
        return event
    digests = {side: [access[2] for access in event[side]] for side in ("reads", "writes")}
    return {**digests, "arguments": event.get("arguments")}
