"""Horovod's operations on lists of NumPy's arrays or PyTorch's tensors.

Each function checks its arguments, and raises on this rank alone if one is bad. It then submits one
request to the process set's `Negotiator`, which starts the operation once all ranks have submitted
it. Waiting for the handle calls `conclude` with the list of results, and returns its value.
"""

import itertools
import math
import operator
import pickle
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from distinit import _arrays, _caller
from distinit._arrays import Array
from distinit._collectives import (
    allgather_async,
    allgather_object_async,
    alltoall_async,
    barrier_async,
    broadcast_async,
)
from distinit._core import Group
from distinit._in_order import OrderedWork
from distinit._reductions import Op, allreduce_async, reduce_scatter_sum_async
from distinit._work import Work, after
from distinit.horovod._basics import Adasum, Average, ReduceOp, Sum, refuse_adasum
from distinit.horovod._negotiation import Handle
from distinit.horovod._process_sets import ProcessSet, bad_value, context, negotiator_of

_Result = TypeVar("_Result")
Conclude = Callable[[list[Array]], _Result]

_OPS: dict[str, Op] = {
    "Average": "sum",
    "Sum": "sum",
    "Min": "min",
    "Max": "max",
    "Product": "product",
}


@dataclass(frozen=True)
class Reduction:
    """A reduction's operator and scale factors. The ranks compare its text."""

    op: ReduceOp = Average
    prescale_factor: float = 1.0
    postscale_factor: float = 1.0
    # Any further setting that must be equal on all ranks, in words.
    note: str = ""

    @classmethod
    def of(
        cls, average: bool | None, op: int | None, prescale: float, postscale: float
    ) -> "Reduction":
        if average is not None:
            if op is not None:
                raise bad_value("op replaces average; pass only one of them")
            message = "average is deprecated; pass op=hvd.Average or op=hvd.Sum"
            warnings.warn(message, DeprecationWarning, stacklevel=_caller.stack_level())
            op = Average if average else Sum
        if op == Adasum:
            refuse_adasum()
        if op is not None and op not in list(ReduceOp):
            raise bad_value(f"op cannot be {op!r}; use hvd.Average, Sum, Min, Max or Product")
        return cls(Average if op is None else ReduceOp(op), float(prescale), float(postscale))

    @classmethod
    def of_gradients(cls, op: int, predivide_factor: float) -> "Reduction":
        if predivide_factor != 1 and op != Average:
            raise bad_value("gradient_predivide_factor needs op=hvd.Average")
        return cls.of(None, op, 1 / predivide_factor, predivide_factor)

    def __str__(self) -> str:
        factors = self.prescale_factor, self.postscale_factor
        scaling = "" if factors == (1, 1) else "scaled by {} and {}".format(*factors)
        return ", ".join(filter(None, [self.op.name, scaling, self.note]))

    def scale_total(self, total: Array, ranks: int) -> Array:
        return _scale(total, self.postscale_factor, ranks if self.op == Average else 1)


def allreduce(
    arrays: Sequence[Array],
    reduction: Reduction,
    name: str | None,
    process_set: ProcessSet,
    conclude: Conclude[_Result],
    *,
    in_place: bool = False,
) -> Handle[_Result]:
    """Joins arrays of the same type and device into one buffer, which does not change any bit."""
    ranks = negotiator_of(process_set).group.size
    _require_numbers(arrays)
    indices_by_kind = defaultdict(list)
    for index, values in enumerate(arrays):
        indices_by_kind[values.dtype, str(getattr(values, "device", ""))].append(index)
    batches = list(indices_by_kind.values())
    buffers = [
        arrays[batch[0]] if in_place and len(batch) == 1 else _joined([arrays[i] for i in batch])
        for batch in batches
    ]
    for buffer in buffers:
        _scale(buffer, reduction.prescale_factor)

    def split_totals(totals: list[Array]) -> _Result:
        results = list(arrays)
        for batch, total in zip(batches, totals, strict=True):
            reduction.scale_total(total, ranks)
            if total is arrays[batch[0]]:
                continue
            shapes = [arrays[index].shape for index in batch]
            bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
            for index, shape, (start, end) in zip(batch, shapes, bounds, strict=True):
                results[index] = total[start:end].reshape(shape)
                if in_place:
                    arrays[index][...] = results[index]
        return conclude(results)

    def start(group: Group, title: str) -> list[Work[Array]]:
        op = _OPS[reduction.op.name]
        return [allreduce_async(group, buffer, op, name=title) for buffer in buffers]

    details = f"{_described(arrays)}, {reduction}"
    return _submit("allreduce", name, process_set, details, arrays, start, split_totals)


def reducescatter(
    arrays: Sequence[Array],
    reduction: Reduction,
    name: str | None,
    process_set: ProcessSet,
    conclude: Conclude[_Result],
) -> Handle[_Result]:
    ranks = negotiator_of(process_set).group.size
    _require_numbers(arrays)
    if reduction.op not in (Average, Sum):
        raise bad_value(f"reducescatter has no op {reduction.op.name}; use hvd.Average or hvd.Sum")
    _require_rows(arrays, "reducescatter")
    addends = [
        values
        if reduction.prescale_factor == 1
        else _scale(_joined([values]), reduction.prescale_factor).reshape(values.shape)
        for values in arrays
    ]
    return _submit(
        "reducescatter",
        name,
        process_set,
        f"{_described(arrays)}, {reduction}",
        arrays,
        lambda group, title: [reduce_scatter_sum_async(group, one, name=title) for one in addends],
        lambda shards: conclude([reduction.scale_total(shard, ranks) for shard in shards]),
    )


def allgather(
    arrays: Sequence[Array], name: str | None, process_set: ProcessSet, conclude: Conclude[_Result]
) -> Handle[_Result]:
    def start(group: Group, title: str) -> list[Work[Array]]:
        return [allgather_async(group, values, name=title) for values in arrays]

    details = _described(arrays, any_length=True)
    return _submit("allgather", name, process_set, details, arrays, start, conclude)


def broadcast(
    arrays: Sequence[Array],
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    conclude: Conclude[_Result],
) -> Handle[_Result]:
    """Overwrites `arrays` with those of `root_rank`."""
    root = _place_of(root_rank, process_set)

    def start(group: Group, title: str) -> list[Work[Array]]:
        return [broadcast_async(group, values, root, name=title) for values in arrays]

    details = f"{_described(arrays)}, from rank {int(root_rank)}"
    return _submit("broadcast", name, process_set, details, arrays, start, conclude)


def alltoall(
    values: Array,
    splits: Sequence[int] | None,
    name: str | None,
    process_set: ProcessSet,
    conclude: Conclude[_Result],
) -> Handle[_Result]:
    """The results are the rows that came, and how many each rank sent."""
    ranks = negotiator_of(process_set).group.size
    _require_rows([values], "alltoall")
    counts = _counts_of(splits, len(values), ranks)
    sent, own_counts = values[: sum(counts)], _counts_like(values, counts)

    def start(group: Group, title: str) -> list[Work[Any]]:
        return [
            alltoall_async(group, sent, counts, name=title),
            alltoall_async(group, own_counts, name=title),
        ]

    details = _described([values], any_length=True)
    return _submit("alltoall", name, process_set, details, [values], start, conclude)


def barrier(process_set: ProcessSet) -> None:
    _submit(
        "barrier", "", process_set, "", [], lambda group, _: [barrier_async(group)], list
    ).wait()


def allgather_object(value: object, name: str | None, process_set: ProcessSet) -> list[Any]:
    return [pickle.loads(one) for one in _gather_bytes(pickle.dumps(value), name, process_set, "")]


def broadcast_object(value: Any, root_rank: int, name: str | None, process_set: ProcessSet) -> Any:
    root = _place_of(root_rank, process_set)
    if context().rank == root_rank:
        _gather_bytes(pickle.dumps(value), name, process_set, f"from rank {int(root_rank)}")
        return value
    return pickle.loads(_gather_bytes(b"", name, process_set, f"from rank {int(root_rank)}")[root])


def padded(rows: Array, length: int) -> Array:
    """Appends rows of zeros until there are `length` rows."""
    if len(rows) == length:
        return rows
    library = _library_of(rows)
    shape = (length - len(rows), *rows.shape[1:])
    zeros = (
        rows.new_zeros(shape) if library.__name__ == "torch" else library.zeros(shape, rows.dtype)
    )
    return library.concatenate([rows, zeros])


def _gather_bytes(pickled: bytes, name: str | None, process_set: ProcessSet, details: str) -> Any:
    def start(group: Group, title: str) -> list[Work[Any]]:
        return [allgather_object_async(group, pickled, name=title)]

    return _submit("objects", name, process_set, details, [], start, list).wait()[0]


def _submit(
    kind: str,
    name: str | None,
    process_set: ProcessSet,
    details: str,
    arrays: Sequence[Array],
    start: Callable[[Group, str], list[Work[Any]]],
    conclude: Conclude[_Result],
) -> Handle[_Result]:
    negotiator = negotiator_of(process_set)
    as_caller = _arrays.as_this_caller(arrays)

    def start_all(title: str) -> OrderedWork[_Result]:
        with as_caller():
            work = after(start(negotiator.group, title), lambda *results: conclude(list(results)))
        return negotiator.started.add(work, as_caller)

    return negotiator.submit(kind, name, f" {details}".rstrip(), start_all)


def _described(arrays: Sequence[Array], *, any_length: bool = False) -> str:
    def words_for(values: Array) -> str:
        shape = ["*", *values.shape[1:]] if any_length else values.shape
        return f"{str(values.dtype).removeprefix('torch.')} [{', '.join(map(str, shape))}]"

    return "of " + (", ".join(map(words_for, arrays)) or "nothing")


def _library_of(values: Array) -> Any:
    return sys.modules["numpy" if type(values).__module__ == "numpy" else "torch"]


def _counts_like(values: Array, counts: list[int]) -> Array:
    library = _library_of(values)
    on_host = {"device": "cpu"} if library.__name__ == "torch" else {}
    return library.asarray(counts, dtype=library.int32, **on_host)


def _joined(arrays: Sequence[Array]) -> Array:
    """Flattens the arrays into one new array, even if there is only one."""
    return _library_of(arrays[0]).concatenate([values.reshape(-1) for values in arrays])


def _scale(values: Array, factor: float, divisor: int = 1) -> Array:
    """Scales in place. As in Horovod, integers are scaled as float64, and rounded toward zero."""
    if factor == divisor == 1:
        return values
    library = _library_of(values)
    if "float" not in str(values.dtype):
        values[...] = library.asarray(values, dtype=library.float64) * factor / divisor
        return values
    if factor != 1:
        values *= factor
    if divisor != 1:
        values /= divisor
    return values


def _require_numbers(arrays: Sequence[Array]) -> None:
    for values in arrays:
        kind = str(values.dtype).removeprefix("torch.")
        if not (
            kind.startswith(("int", "uint")) or kind.endswith(("float16", "float32", "float64"))
        ):
            raise bad_value(
                f"{kind} cannot be reduced; use integers, or floats of 16, 32 or 64 bits"
            )


def _require_rows(arrays: Sequence[Array], kind: str) -> None:
    if any(values.ndim == 0 for values in arrays):
        raise bad_value(f"{kind} divides the first dimension, which a scalar lacks; reshape it")


def _counts_of(splits: Sequence[int] | None, rows: int, ranks: int) -> list[int]:
    if splits is None:
        if rows % ranks:
            raise bad_value(f"alltoall: {rows} rows do not divide among {ranks} ranks; pass splits")
        return [rows // ranks] * ranks
    counts = list(splits)
    are_counts = all(isinstance(count, int) and count >= 0 for count in counts)
    if not are_counts or len(counts) != ranks or sum(counts) > rows:
        raise bad_value(
            f"alltoall: the splits cannot be {counts}; pass {ranks} integers from 0 up, which add"
            f" up to at most the tensor's {rows} rows"
        )
    return counts


def _place_of(root_rank: int, process_set: ProcessSet) -> int:
    """Converts a rank of the job to a rank of the process set."""
    negotiator_of(process_set)  # Raises unless this rank is a member.
    ranks = process_set.ranks or []
    if operator.index(root_rank) not in ranks:
        raise bad_value(f"root_rank cannot be {root_rank}; pass a rank of {process_set}")
    return ranks.index(root_rank)
