"""Finds the first step at which two runs differ."""

import itertools
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from distinit_tracer.compare import gaps
from distinit_tracer.compare.steps import Line, Rank, Unusable, ranks_of

# In the order in which a step comes by them.
_KINDS = ("batches", "initial weights", "gradients", "weights")
_END = "(the end of one run)"


@dataclass
class Difference:
    step: int
    rank: int
    kind: str
    name: str

    def tensor(self) -> str:
        if self.kind == "batches":
            number, loader = self.name.split("/")
            return f"batch {number} of loader pass {loader}"
        return f"{self.kind}/{self.name}" if self.name else self.kind

    def window(self) -> dict[str, int]:
        """What a full trace must cover."""
        batch = {"batch": int(self.name.split("/")[0])} if self.kind == "batches" else {}
        return {"step": self.step, **batch}


def compare(
    expected: str, found: str, ranks: int, tolerance: float | None, measures: bool
) -> dict[str, Any]:
    try:
        ours, theirs = ranks_of(Path(expected)), ranks_of(Path(found))
        answer = _summary_of(theirs, ranks)
        # Other layouts deal other batches to a rank, so only what all ranks share is compared.
        first = first_difference(ours, theirs, shared_only=len(ours) != len(theirs))
        if first is None:
            return answer
        answer["difference"] = {**asdict(first), "tensor": first.tensor()}
        if first.kind == _END:
            answer["cause"] = (
                "stops_early",
                f"Only one of the runs has a step {first.step}, and they agree until then. Look at"
                " what ends the training: a time limit, a random draw, or a count of batches.",
            )
        else:
            answer["window"] = first.window()
        return answer | (gaps.judge(ours, theirs, tolerance) if measures else {})
    except Unusable as error:
        return {"failure": str(error)}


def first_difference(
    ours: list[Rank], theirs: list[Rank], *, shared_only: bool
) -> Difference | None:
    pairs = [(ours[0 if shared_only else rank.number], rank) for rank in theirs]
    kinds = _KINDS[1:] if shared_only else _KINDS
    found = filter(None, (_first_of_rank(one, other, kinds) for one, other in pairs))
    order = [*_KINDS, _END]
    return min(found, key=lambda first: (first.step, order.index(first.kind)), default=None)


def _first_of_rank(one: Rank, other: Rank, kinds: tuple[str, ...]) -> Difference | None:
    nothing: Line = {}
    lines = itertools.zip_longest(one.steps(), other.steps(), fillvalue=nothing)
    for step, (expected, found) in enumerate(lines):
        if ("weights" in expected) != ("weights" in found):
            return Difference(step, other.number, _END, "")
        for kind in kinds:
            left, right = expected.get(kind, {}), found.get(kind, {})
            # A thread that reads ahead may take a batch during either of two steps.
            names = [name for name in left if name in right] if kind == "batches" else left | right
            for name in names:
                if left.get(name) != right.get(name):
                    return Difference(step, other.number, kind, name)
    return None


def _summary_of(ranks: list[Rank], wanted: int) -> dict[str, Any]:
    if len(ranks) < wanted:
        raise Unusable(
            f"only {len(ranks)} of its {wanted} ranks stepped an optimizer\nThe launcher must start"
            " them all, and all must see the current folder or that of --keep."
        )
    steps = records = updated = 0
    for rank in ranks:
        for line in rank.steps():
            steps += rank.number == 0 and "weights" in line
            records += sum(len(line.get(kind, ())) for kind in _KINDS)
            updated += len(line.get("gradients", ()))
            if unreadable := [
                name for name, digest in line.get("weights", {}).items() if not digest
            ]:
                raise Unusable(
                    f"the values of {unreadable[0]!r} cannot be read\nOnly plain tensors and"
                    " DTensors can be traced. Leave out --torch, and use --output."
                )
    if not updated:
        raise Unusable(
            "no parameter had a gradient when its optimizer stepped\nCall backward() first."
        )
    return {"steps": steps, "records": records}
