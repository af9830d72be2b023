"""Sums whose bits do not depend on the layout.

Two sums of one size could be confused, so without a name all ranks must reach a sum (or make a
TreeSum) on the same line. To sum from different branches, give both one name.
"""

import array
import contextlib
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal, TypeVar

from distinit import _arrays, _caller, _core
from distinit._arrays import Array
from distinit._core import Group, Mode
from distinit._errors import bad_input
from distinit._sharing import errors_shared, require_group, run_async, run_blocking
from distinit._work import Work

_Total = TypeVar("_Total")
Device = Literal["cpu", "cuda"]


def leaves_of(dist: Group, leaves: int) -> range:
    """The consecutive leaves, out of `leaves`, that this rank computes. There may be none."""
    require_group(dist)
    return range(*_core.leaves_of(dist, leaves))


class TreeSum:
    """Adds a fixed number of leaves in one fixed tree: the same bits on any number of ranks.

    A leaf is an array of `elements` values, or a list of arrays if `elements` is a list. `dtype` is
    a float of 16, 32 or 64 bits: its name, or NumPy's or PyTorch's type. With `device="cuda"`,
    making the sum is collective and its arrays are on the rank's GPU, if the rank has one.
    """

    def __init__(
        self,
        dist: Group,
        leaves: int,
        elements: int | Sequence[int],
        dtype: object = "float32",
        *,
        device: Device = "cpu",
        name: str = "",
    ) -> None:
        require_group(dist)
        self._group = dist
        on_gpus = is_cuda(device)
        with errors_shared(dist) if on_gpus else contextlib.nullcontext():
            sizes = list(elements) if isinstance(elements, Iterable) else [elements]
            if any(operator.index(size) < 0 for size in sizes):
                raise bad_input(f"a TreeSum cannot have {elements} elements; use counts from 0 up")
            type_name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
            name = name or _caller.site()
            self._sum = _core.TreeSum(dist, leaves, sizes, type_name, on_gpus, name)
        self._shard_is_tensor = str(dtype).startswith("torch.") or type_name == "bfloat16"
        self._type_name = type_name
        self._gpus = _core.context_of(dist).gpus if on_gpus else []
        self._my_leaves = leaves_of(dist, leaves)

    def my_leaves(self) -> range:
        """The consecutive leaves that this rank computes. There may be none."""
        return self._my_leaves

    def add(self, leaf: int, values: Array | Sequence[Array | None]) -> None:
        """Takes the next of `my_leaves()`; `values` can be reused at once. None stands for zeros.

        Does not communicate. Raises, and changes nothing, if the leaf does not fit.
        """
        tensors = [None if item is None else _arrays.readable(item) for item in _listed(values)]
        self._sum.add(leaf, *_arrays.with_stream(tensors))

    def finish(self, total: _Total) -> _Total:
        """Collective. Writes the total of all leaves on every rank, and starts the next sum."""
        return run_blocking(self._group, partial(self._finish, total))

    def finish_async(self, total: _Total) -> Work[_Total]:
        """Starts `finish`. Until it has finished, `add` raises and `reset` does nothing."""
        return run_async(self._group, partial(self._finish, total))

    def finish_scatter(self) -> Array:
        """Collective. Returns only this rank's shard of the total, as `reduce_scatter_sum` would.

        A list of arrays counts as one, end to end. The shard is a PyTorch tensor on the sum's
        device if `dtype` was PyTorch's or is bfloat16, and otherwise a NumPy array.
        """
        return run_blocking(self._group, self._finish_scatter)

    def finish_scatter_async(self) -> Work[Array]:
        """Starts `finish_scatter`."""
        return run_async(self._group, self._finish_scatter)

    def reset(self) -> None:
        """Drops the leaves added since the last `finish`."""
        self._sum.reset()

    def _finish(self, total: _Total, mode: Mode) -> Work[_Total]:
        tensors = [_arrays.writable(item) for item in _listed(total)]
        return Work(self._sum.finish(*_arrays.with_stream(tensors), mode), lambda: total)

    def _finish_scatter(self, mode: Mode) -> Work[Array]:
        work = self._sum.finish_scatter(mode)
        if not (self._gpus and self._shard_is_tensor):
            return Work(work, partial(work.result, self._shard_is_tensor))
        import torch

        dtype, device = getattr(torch, self._type_name), f"cuda:{self._gpus[0].ordinal}"
        return Work(work, partial(_arrays.result_on_gpu, work, dtype, device))


def exact_sum(dist: Group, values: Array | float | Sequence[float], *, name: str = "") -> float:
    """Collective. The sum of all ranks' values as if computed exactly and rounded once.

    Takes numbers, or an array of integers or floats. Ranks may pass any number of values.
    """
    with errors_shared(dist):
        if isinstance(values, (int, float, list, tuple, range)):
            values = _terms_of([values] if isinstance(values, (int, float)) else values)
        return _core.exact_sum(dist, _arrays.readable_on_host(values), name or _caller.site())


def _terms_of(numbers: Iterable[Array]) -> Array:
    """Returns doubles with the same exact sum. An integer above 2^53 needs more than one."""
    terms = array.array("d")
    for number in numbers:
        # This unwraps NumPy's and PyTorch's scalars.
        rest = number.item() if hasattr(number, "item") else number
        terms.append(rest)
        while isinstance(rest, int) and (rest := rest - int(terms[-1])):
            terms.append(rest)
    return terms


def _listed(values: Array) -> Sequence[Array]:
    return values if isinstance(values, (list, tuple)) else [values]


def is_cuda(device: object) -> bool:
    kind = str(device).partition(":")[0]
    if kind not in ("cpu", "cuda"):
        raise bad_input(f"device cannot be {device!r}; use 'cpu' or 'cuda'")
    return kind == "cuda"
