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

    `device` is that of `values`, and need only be given where some ranks have no GPU.
    """
    with errors_shared(dist):
        on_gpus = _arrays.is_on_gpu(values) if device is None else is_cuda(device)
        _sum_floats(dist, _arrays.writable(values), name, on_gpus=on_gpus)


def allreduce(group: Group, array: Array, op: Op = "sum", *, name: str = "") -> Array:
    """Collective. Reduces in place, and returns `array`. A sum has the bits of `allreduce_sum`.

    Integers wrap around. Booleans combine by "or" for "sum" and "max", and otherwise by "and".
    """
    with errors_shared(group):
        if _op_named(op) == _core.Op.sum and _arrays.can_sum_on_gpu(array):
            dense, conclude = _arrays.writable_on_device(array)
            _sum_floats(group, dense, name, on_gpus=True)
        else:
            conclude = _allreduce(group, array, op, name, Mode.blocking).wait
    return conclude()


def allreduce_async(group: Group, array: Array, op: Op = "sum", *, name: str = "") -> Work[Array]:
    """Starts `allreduce`. A tensor on a GPU goes through the host."""
    return run_async(group, partial(_allreduce, group, array, op, name))


def reduce_scatter_sum(group: Group, array: Array, *, name: str = "") -> Array:
    """Collective. Returns this rank's rows of the sum, with the bits that `allreduce` gives there.

    The shards are in rank order, and the first `len(array) % size` have one row more than the rest.
    """
    return run_blocking(group, partial(_reduce_scatter_sum, group, array, name))


def reduce_scatter_sum_async(group: Group, array: Array, *, name: str = "") -> Work[Array]:
    """Starts `reduce_scatter_sum`."""
    return run_async(group, partial(_reduce_scatter_sum, group, array, name))


def _sum_floats(group: Group, array: Array, name: str, *, on_gpus: bool) -> None:
    [tensor], stream = _arrays.with_stream([array])
    _core.allreduce_sum(group, tensor, on_gpus, stream, name or _caller.site())


def _allreduce(group: Group, array: Array, op: Op, name: str, mode: Mode) -> Work[Array]:
    host, copy_back = _arrays.writable_on_host(array)
    work = _core.allreduce(group, host, _op_named(op), name or _caller.site(), mode)
    return Work(work, copy_back)


def _reduce_scatter_sum(group: Group, array: Array, name: str, mode: Mode) -> Work[Array]:
    host = _arrays.readable_on_host(array)
    work = _core.reduce_scatter_sum(group, host, name or _caller.site(), mode)
    return Work(work, _arrays.result_like(array, work))


def _op_named(op: object) -> _core.Op:
    if not isinstance(op, str) or op not in _core.Op.__members__:
        raise bad_input(f"op cannot be {op!r}; use 'sum', 'min', 'max' or 'product'")
    return _core.Op[op]
