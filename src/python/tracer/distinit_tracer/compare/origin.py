"""Follows a difference back through two full traces, to the event that made it.

The first event that differs will not do: initial weights may be overwritten, and a time may be
summed for a log. So each storage carries the root of its difference, and the root that reaches a
batch, a gradient or a weight is the origin.
"""

import linecache
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distinit_tracer.compare import runs
from distinit_tracer.compare.causes import CAUSES
from distinit_tracer.compare.sources import Program, Site
from distinit_tracer.compare.steps import Line, Unusable, lines_of, ranks_of

# Suspects, which a write that differs replaces. They become causes when a difference is read.
_ONCE_READ = {"allocation": "uninitialized", "store": "entry"}
_LINES_AROUND = 4
_LONGEST_LINE = 300


@dataclass(frozen=True)
class Root:
    kind: str
    operator: str
    site: Site | None
    step: int
    rank: int
    # The earliest wins, but a kernel's scratch output, which may hold anything, comes last.
    order: tuple[bool, int]
    collective: int = 0
    source: Site | None = None


class Flow:
    """One process's events in both runs, or those of loading one batch."""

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
        others = {key: _essence(event) for key, event in _keyed(lines_of(theirs))}
        for index, (key, event) in enumerate(_keyed(lines_of(ours))):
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

    def _take(self, index: int, event: Line, other: Line | None) -> None:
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

    def _differing(self, marks: list[Any], others: list[int] | None) -> list[Any]:
        if others is None or len(others) != len(marks):
            return marks
        pairs = list(zip(marks, others, strict=True))
        for (storage, is_whole, digest), other in pairs:
            if is_whole and digest == other:
                self._roots.pop(storage, None)
        return [mark for mark, other in pairs if mark[2] != other]

    def _write(self, marks: list[Any], root: Root, *, is_new: bool) -> None:
        for storage, is_whole, digest in marks:
            before = self._roots.get(storage)
            is_replaced = is_new or (is_whole and digest is not None)
            if is_replaced or before is None or before.kind in (*_ONCE_READ, "collective"):
                self._roots[storage] = root

    def _in_loader(self, here: Root, event: Line, other: Line) -> Root:
        sites = {name: site and tuple(site) for name, site in event["sites"].items()}
        unknown = replace(here, kind="entry", operator="DataLoader", site=sites["loader"])
        ours, theirs = (
            folder / f"batch-{digest}.jsonl"
            for folder, digest in zip(
                self._folders, (event["digest"], other["digest"]), strict=True
            )
        )
        if not (ours.exists() and theirs.exists()):
            return unknown
        facts = next(lines_of(ours))
        if facts["indices"] != next(lines_of(theirs))["indices"]:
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


def find(expected: str, found: str, window: dict[str, int]) -> dict[str, Any]:
    """Without an origin, the answer has the window to try next."""
    folders = Path(expected), Path(found)
    try:
        ours, theirs = map(ranks_of, folders)
        first = (
            runs.first_difference(ours, theirs, shared_only=False)
            if len(ours) == len(theirs)
            else None
        )
        if first is None:
            return {"window": window}
        flows = [Flow(folders, rank.number, {}) for rank in ours]
        if first.window() == window or first.window() == {"step": 0}:
            for flow, *ranks in zip(flows, ours, theirs, strict=True):
                files = (rank.file.with_name(f"operators-{rank.process}.jsonl") for rank in ranks)
                flow.follow(*files)
    except Unusable as error:
        return {"failure": str(error)}
    # Ranks that differ in their batch need not wait for the sum to do so.
    roots = [_sender_of(flow.result, flows) for flow in flows if flow.result is not None]
    if not roots:
        return {"window": first.window()}
    root = min(roots, key=lambda root: (root.kind == "collective", root.step, root.rank))
    return _explained(root, flows[root.rank], first.step)


def _sender_of(root: Root, flows: list[Flow]) -> Root:
    """A rank that only received a difference is not its origin."""
    while root.kind == "collective":
        sent = [
            sent
            for flow in flows
            for sent in flow.sent[root.collective : root.collective + 1]
            if sent
        ]
        if not sent:
            break
        root = min(sent, key=lambda root: root.order)
    return root


def _explained(root: Root, flow: Flow, step: int) -> dict[str, Any]:
    program = Program(flow.files, flow.unseeded, flow.unseeded_sites)
    kind = "race" if root.kind == "thread write" else root.kind
    site, source = root.site, root.source
    if kind == "random":
        kind, source = program.source_of_seeds(site) or ("unseeded_torch", None)
    elif kind == "race":
        # A thread may also do nothing worse than draw without a seed.
        found = program.source_of(source or site)
        kind, source = found if found and found[0].startswith("unseeded") else (kind, source)
    elif kind in ("entry", "order"):
        if found := program.source_of(site):
            kind, source = found
        elif kind == "order":
            is_torchs = "torch" in flow.unseeded
            kind, source = (program.source_of_seeds(None) if is_torchs else None) or (
                "sample_order",
                None,
            )
        else:
            kind = "outside_value"

    entry = None
    # A generator is mended where it is made. A function's first line says less than any other.
    if source is not None and (kind == "unseeded_generator" or program.is_function(site)):
        site, source, entry = source, None, site
    label, text = CAUSES[kind]
    origin = {"step": step, "rank": root.rank, "kind": label, "operator": root.operator}
    places = {"source": source, "entry": entry}
    return {
        "origin": {
            **origin,
            "place": _place(site),
            **{name: _place(other) for name, other in places.items() if other not in (None, site)},
        },
        "cause": (label, text),
    }


def _place(site: Site | None) -> dict[str, Any] | None:
    if site is None:
        return None
    file, line = site
    first = max(line - _LINES_AROUND, 1)
    lines = linecache.getlines(file)[first - 1 : line + _LINES_AROUND]
    context = [text.rstrip()[:_LONGEST_LINE] for text in lines]
    return {"file": file, "line": line, "first_line": first, "context": context}


def _keyed(events: Iterable[Line]) -> Iterator[tuple[int, Line]]:
    """Pairs events by what and where they are, so that an extra one shifts no others."""
    counts: Counter[str] = Counter()
    for event in events:
        name = f"{event['kind']} {event.get('name')} {event.get('step')} {event.get('site')}"
        counts[name] += 1
        yield hash((name, counts[name])), event


def _essence(event: Line) -> Line:
    if event["kind"] in ("facts", "batch"):
        return event
    digests = {side: [mark[2] for mark in event[side]] for side in ("reads", "writes")}
    return {**digests, "arguments": event.get("arguments")}
