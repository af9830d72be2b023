"""Finds a `Subset` that differs between ranks, as after a `random_split` with each rank's seed.

One rank would then train on samples that another holds out. Not every rank need make the same data
sets, so a comparison waits in `_pending` until the ranks are sure to meet.
"""

import array
import itertools
import sys
from collections.abc import Sized
from typing import Any

import torch

from distinit import _caller, _core
from distinit._audit import fingerprint
from distinit._core import Context, Group

_SUBSETS_DIFFER = (
    "the data set holds a Subset that differs between ranks. Start with"
    ' seed_derivation="shared", or give random_split the generator'
    " torch.Generator().manual_seed(dist.master_seed)"
)

# For each data set that waits: a description of its indices, and the lines that made it.
_pending: list[tuple[str, str]] = []


def require_same(dist: Context, dataset: Any) -> None:
    """Compares the data set's subsets now if that is safe, and else at the next step."""
    if not defer_comparison(dataset):
        return
    # The other ranks may make no such data set. If they wait for this rank in another group or
    # library meanwhile, comparing now would deadlock.
    uses_gloo_or_nccl = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (uses_gloo_or_nccl or "mpi4py.MPI" in sys.modules or _core.uses_groups(dist)):
        compare_pending(dist)


def defer_comparison(dataset: Any) -> bool:
    """Adds the data set to `_pending` if it holds a `Subset`, and returns whether it does."""
    indices = [array.array("q", map(int, subset.indices)) for subset in _subsets_in(dataset)]
    if indices:
        count = len(dataset) if isinstance(dataset, Sized) else "some"
        value = f"{count} samples, whose indices have the fingerprint {fingerprint(indices)}"
        _pending.append((value, _caller.sites()))
    return bool(indices)


def compare_pending(group: Group) -> None:
    """Compares the waiting data sets. One that some ranks of the group lack is skipped."""
    while _pending:
        _core.require_same_value(group, *_pending.pop(0), _SUBSETS_DIFFER)


def _subsets_in(dataset: Any) -> list[Any]:
    """Searches through wrappers, such as ConcatDataset, that hold data sets as attributes."""
    found, seen, waiting = [], set(), [dataset]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.utils.data.Subset):
            found.append(item)
        for field in getattr(item, "__dict__", {}).values():
            parts = field.values() if isinstance(field, dict) else field
            if not isinstance(field, (list, tuple, dict)):
                parts = [field]
            waiting.extend(itertools.takewhile(_is_dataset, parts))
    return found


def _is_dataset(value: object) -> bool:
    return isinstance(value, torch.utils.data.Dataset) or hasattr(value, "dataset")
