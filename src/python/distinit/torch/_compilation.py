"""Refuses kernels that `torch.compile` picks by the shapes which one rank happens to have seen."""

import sys

from distinit import _strict
from distinit._core import Group


def graphs_so_far() -> int:
    """Does not import the compiler."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def require_static_shapes(group: Group) -> None:
    """After a micro-batch that has compiled a graph. Dynamo notes each size that it saw change."""
    notes = sys.modules.get("torch._dynamo.pgo")
    if any(
        isinstance(entry.size, tuple) and not all(isinstance(size, int) for size in entry.size)
        for code in (getattr(notes, "_CODE_STATE", None) or {}).values()
        for entry in code.automatic_dynamic.values()
    ):
        _strict.refuse(
            group,
            "torch.compile has met a second shape, and now picks its kernels by the shapes that"
            " this rank has seen, so the bits would depend on the number of ranks; pad to one"
            " shape, or pass dynamic=False",
        )
