"""Reads the light traces of a run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Line = dict[str, Any]


class Unusable(Exception):
    """The run cannot be compared. The first line says why, and the rest what to do."""


@dataclass
class Rank:
    number: int
    process: str
    file: Path

    def steps(self) -> Iterator[Line]:
        lines = lines_of(self.file)
        next(lines)
        return lines


def ranks_of(folder: Path) -> list[Rank]:
    if not (folder / "torch").exists():
        raise Unusable(
            "it never imported PyTorch\nLeave out --torch, and audit it or use --output."
        )
    ranks = []
    for file in folder.glob("steps-*.jsonl"):
        header = next(lines_of(file), None)
        if header is None:
            raise Unusable("a rank's trace is empty\nCheck that the disk is not full.")
        ranks.append(Rank(header["rank"], header["process"], file))
    if not ranks:
        raise Unusable(
            "it never stepped an optimizer\nSteps are seen in torch.optim.Optimizer and its"
            " subclasses. For any other program, leave out --torch and use --output."
        )
    ranks.sort(key=lambda rank: rank.number)
    if [rank.number for rank in ranks] != list(range(len(ranks))):
        found = ", ".join(str(rank.number) for rank in ranks[:16])
        raise Unusable(
            f"the processes that stepped an optimizer were ranks {found}\nEach rank must step, in"
            " one process, and all must see the current folder or that of --keep."
        )
    return ranks


def lines_of(file: Path) -> Iterator[Line]:
    with file.open() as lines:
        for line in lines:
            try:
                yield json.loads(line)
            except ValueError:
                raise Unusable(
                    f"{file.name} is cut short\nCheck that the disk is not full."
                ) from None
