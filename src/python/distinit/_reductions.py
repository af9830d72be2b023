"""Reductions in which rank r is leaf r of the sum tree. Their bits depend on the number of ranks.

Without a name, all ranks must reach a reduction on the same line.
"""

from functools import partial
from typing import Literal

from distinit import _arrays, _caller, _core
from distinit._arrays import Array
from distinit._core import Group, Mode
from distinit._errors import bad_input
from distinit._sharing import errors_shared, run_async, run_blocking
from distinit._sums import Device, is_cuda
from distinit._work import Work

Op = Literal["sum", "min", "max", "product"]


def allreduce_sum(
    dist: Group, values: Array, *, device: Device | None = None, name: str = ""
) -> None:
    """Collective. Sums floats in place.

    `device` is that of `values` unless it is given. A rank without a GPU passes host memory.
    """
    with errors_shared(dist):
        on_gpus = _arrays.is_on_gpu(values) if device is None else is_cuda(device)
        [tensor], stream = _arrays.with_stream([_arrays.writable(values)])
        _core.allreduce_sum(dist, tensor, on_gpus, stream, name or _caller.site())


def allreduce(group: Group, array: Array, op: Op = "sum", *, name: str = "") -> Array:
    """Collective. Reduces in place, and returns `array`. A sum has the bits of `allreduce_sum`.

    Integers wrap around. Booleans combine by "or" for "sum" and "max", and otherwise by "and".
    """
    return run_blocking(group, partial(_allreduce, group, array, op, name))


def allreduce_async(group: Group, array: Array, op: Op = "sum", *, name: str = "") -> Work[Array]:
    """Starts `allreduce`."""
    return run_async(group, partial(_allreduce, group, array, op, name))


def reduce_scatter_sum(group: Group, array: Array, *, name: str = "") -> Array:
    """Collective. Returns this rank's rows of the sum, with the bits that `allreduce` gives there.

    The shards are in rank order, and the first `len(array) % size` have one row more than the rest.
    """
    return run_blocking(group, partial(_reduce_scatter_sum, group, array, name))


def reduce_scatter_sum_async(group: Group, array: Array, *, name: str = "") -> Work[Array]:
    """Starts `reduce_scatter_sum`."""
    return run_async(group, partial(_reduce_scatter_sum, group, array, name))


def _allreduce(group: Group, array: Array, op: Op, name: str, mode: Mode) -> Work[Array]:
    values, stream, copy_back = _arrays.to_overwrite(group, array)
    work = _core.allreduce(group, values, stream, _op_named(op), name or _caller.site(), mode)
    return Work(work, copy_back)


def _reduce_scatter_sum(group: Group, array: Array, name: str, mode: Mode) -> Work[Array]:
    values, stream = _arrays.to_send(group, array)
    work = _core.reduce_scatter_sum(group, values, stream, name or _caller.site(), mode)
    return Work(work, _arrays.result_like(array, stream, work))


def _op_named(op: object) -> _core.Op:
    if not isinstance(op, str) or op not in _core.Op.__members__:
        raise bad_input(f"op cannot be {op!r}; use 'sum', 'min', 'max' or 'product'")
    return _core.Op[op]
