"""PyTorch's collectives in terms of distinit's.

Each function starts its operation and returns a `Work`. As on Gloo and NCCL, shapes may differ if
the numbers of elements match, and autograd does not see the writes. Anything else that must be
equal on all ranks becomes part of the call's name, which the library compares. Where a function
takes one tensor for each rank, a list of a single tensor is divided into equal parts.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distinit import _arrays, _core, _tensors
from distinit._collectives import allgather_async, alltoall_async
from distinit._core import Group, Mode
from distinit._errors import bad_input
from distinit._point_to_point import receive_async, send_async
from distinit._reductions import Op, allreduce_async
from distinit._sharing import run_async
from distinit._work import Work, after

ReduceOp = Any

_SUMS = ("SUM", "AVG", "PREMUL_SUM")
_OPS: dict[str, Op] = {
    **dict.fromkeys(_SUMS, "sum"),
    "MIN": "min",
    "MAX": "max",
    "PRODUCT": "product",
}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


def _one_collective(start: Callable[..., Work[Any]]) -> Callable[..., Work[Any]]:
    """Decorates a function that starts one collective, so that its errors reach all ranks."""

    @functools.wraps(start)
    def start_or_fail(group: Group, *arguments: object) -> Work[Any]:
        return run_async(group, lambda _mode: start(group, *arguments))

    return start_or_fail


@_one_collective
def reduce(group: Group, tensor: Tensor, op: ReduceOp, root: int | None) -> Work[Any]:
    """Reduces into `root`'s tensor, or into every rank's if `root` is None."""
    values = _dense(tensor)
    if root is None:
        return _allreduce(group, values, op, "all_reduce")
    _require_member(group, root)
    return _allreduce(
        group, values if group.rank == root else values.clone(), op, f"to rank {root}"
    )


@_one_collective
def reduce_scatter(group: Group, output: Tensor, inputs: list[Tensor], op: ReduceOp) -> Work[Any]:
    sizes = _sizes_of(group, inputs, [], "reduce_scatter's input")
    _require_size(output, sizes[group.rank], "reduce_scatter's output")
    values, name = _joined(inputs, output), f"reduce_scatter of {_in_words(sizes)}"
    if op.op.name not in _SUMS or len(set(sizes)) > 1:
        total = _allreduce(group, values.clone(), op, name)
        return after([total], lambda whole: _copy(whole.split(sizes)[group.rank], [output]))

    values = _addend(values, op)
    shard = _dense(output) if output.dtype == values.dtype else values.new_empty(output.shape)
    work = _into(group, [shard], values, _core.reduce_scatter_sum, f"{name}, {op.op.name}")
    return after([work], lambda _none: _conclude_sum(group, shard, op, _dense(output)))


@_one_collective
def allgather(group: Group, outputs: list[Tensor], tensor: Tensor) -> Work[Any]:
    sizes = _sizes_of(group, outputs, [], "all_gather's output")
    _require_size(tensor, sizes[group.rank], "all_gather's input")
    name = f"all_gather of {_in_words(sizes)}"
    return _into(group, outputs, _joined([tensor], outputs[0]), _core.allgather, name)


@_one_collective
def gather(group: Group, outputs: list[Tensor], tensor: Tensor, root: int) -> Work[Any]:
    _require_member(group, root)
    outputs = outputs if group.rank == root else []
    if group.rank == root:
        _require_equal_parts(group, outputs, tensor, "gather's output")
    counts = [tensor.numel() * (rank == root) for rank in range(group.size)]
    name = f"gather of {tensor.numel()} to rank {root}"
    return _into(group, outputs, _joined([tensor], tensor), _core.alltoall, counts, name)


@_one_collective
def scatter(group: Group, output: Tensor, inputs: list[Tensor], root: int) -> Work[Any]:
    _require_member(group, root)
    inputs = inputs if group.rank == root else []
    if group.rank == root:
        _require_equal_parts(group, inputs, output, "scatter's input")
    counts = [output.numel() * (group.rank == root)] * group.size
    name = f"scatter of {output.numel()} from rank {root}"
    return _into(group, [output], _joined(inputs, output), _core.alltoall, counts, name)


def alltoall(
    group: Group,
    outputs: list[Tensor],
    rows_in: list[int],
    inputs: list[Tensor],
    rows_out: list[int],
) -> Work[Any]:
    """Also compares the parts' sizes, since wrong ones may add up to the right total.

    `rows_in` are the rows that come from each rank, and `rows_out` those that go to each.
    """
    expected: list[int] = []

    def sizes_out() -> list[int]:
        expected[:] = _sizes_of(group, outputs, rows_in, "all_to_all's output")
        return _sizes_of(group, inputs, rows_out, "all_to_all's input")

    def start_sizes(_mode: Mode) -> Work[Any]:
        sizes = torch.tensor(sizes_out(), device="cpu")
        return alltoall_async(group, sizes, name="all_to_all's sizes")

    def start_values(_mode: Mode) -> Work[Any]:
        values = _joined(inputs, outputs[0])
        return _into(group, outputs, values, _core.alltoall, sizes_out(), "all_to_all")

    def check(arrived: Tensor, _none: None) -> None:
        if arrived.tolist() != expected:
            raise bad_input(
                f"all_to_all: the ranks sent {arrived.tolist()} elements to this one, whose output"
                f" expects {expected}; make its split sizes match theirs"
            )

    return after([run_async(group, start_sizes), run_async(group, start_values)], check)


def send(group: Group, tensor: Tensor, peer: int, name: str) -> Work[Any]:
    return send_async(group, _dense(tensor).reshape(-1), peer, name=name)


def receive(group: Group, tensor: Tensor, peer: int, name: str) -> Work[Any]:
    flat, copy_back = _flat_place([tensor], tensor)
    return after([receive_async(group, flat, peer, name=name)], lambda _flat: copy_back())


def _allreduce(group: Group, values: Tensor, op: ReduceOp, name: str) -> Work[Tensor]:
    kind = op.op.name
    name = f"{name}, {kind}"
    if kind in _BITWISE:
        if values.is_floating_point():
            raise bad_input(f"ReduceOp.{kind} cannot take {values.dtype}; pass integers")
        rows = allgather_async(group, values.reshape(1, -1), name=name)
        return after([rows], lambda all_: _copy(functools.reduce(_BITWISE[kind], all_), [values]))
    work = allreduce_async(group, _addend(values, op), _OPS[kind], name=name)
    return after([work], lambda total: _conclude_sum(group, total, op, values))


def _addend(values: Tensor, op: ReduceOp) -> Tensor:
    """What this rank contributes to the reduction: `values`, or a scaled or widened copy."""
    if op.op.name == "AVG" and values.dtype == torch.bool:
        raise bad_input("ReduceOp.AVG cannot take torch.bool; pass numbers")
    if op.op.name == "PREMUL_SUM":
        factor = op.factor
        return values * (factor.reshape(()) if isinstance(factor, Tensor) else factor)
    # The sum may overflow where the average does not.
    return values.float() if op.op.name == "AVG" and values.dtype == torch.float16 else values


def _conclude_sum(group: Group, total: Tensor, op: ReduceOp, output: Tensor) -> Tensor:
    if op.op.name == "AVG":
        total.div_(group.size, rounding_mode=None if total.is_floating_point() else "trunc")
    return output if total.data_ptr() == output.data_ptr() else output.copy_(total)


def _into(
    group: Group, outputs: list[Tensor], values: Tensor, start: Any, *arguments: object
) -> Work[Any]:
    """Calls `start`, an operation of `_core` that has a result, and writes that to `outputs`."""
    _require_alike(outputs, values)
    flat, copy_back = _flat_place(outputs, values)
    if flat.untyped_storage().data_ptr() == values.untyped_storage().data_ptr():
        values = values.clone()
    source, stream = _arrays.to_send(group, values)
    target, _, from_host = _arrays.to_overwrite(group, flat)
    work = Work(start(group, source, stream, *arguments, Mode.asynchronous, target), from_host)
    return after([work], lambda _flat: copy_back())


def _flat_place(outputs: list[Tensor], like: Tensor) -> tuple[Tensor, Callable[[], object]]:
    """Returns a flat tensor to receive into, and a function that then copies it to `outputs`."""
    if len(outputs) == 1 and outputs[0].is_contiguous():
        return _dense(outputs[0]).view(-1), lambda: None
    flat = like.new_empty(sum(output.numel() for output in outputs))
    return flat, lambda: outputs and _copy(flat, outputs)


def _copy(flat: Tensor, outputs: list[Tensor]) -> Tensor:
    parts = flat.split([output.numel() for output in outputs])
    for output, part in zip(outputs, parts, strict=True):
        _dense(output).copy_(part.view(output.shape))
    return outputs[0]


def _joined(tensors: list[Tensor], like: Tensor) -> Tensor:
    _require_alike(tensors, like)
    parts = [_dense(tensor).reshape(-1) for tensor in tensors] or [like.new_empty(0)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise bad_input(
            'the back end "distinit" has no sparse tensors; pass to_dense(), or make the embedding'
            " with sparse=False"
        )
    _tensors.require_values(tensor, "the tensor")
    return tensor.data


def _sizes_of(group: Group, tensors: list[Tensor], rows: Sequence[int], role: str) -> list[int]:
    """The number of elements for each rank.

    `tensors` has one tensor for each rank, or a single one. That is divided by `rows` if there are
    any, and otherwise equally.
    """
    if len(tensors) == group.size and not rows:
        return [tensor.numel() for tensor in tensors]
    if len(tensors) != 1:
        raise bad_input(f"{role} has {len(tensors)} tensors; pass {group.size}, one for each rank")
    shape, whole = list(tensors[0].shape), tensors[0].numel()
    sizes = [count * math.prod(shape[1:]) for count in rows] or [whole // group.size] * group.size
    if len(sizes) != group.size or sum(sizes) != whole or min(sizes) < 0:
        raise bad_input(
            f"{role} has the shape {shape}, which does not divide into {list(rows) or 'equal'}"
            f" rows; give it a part for each of the {group.size} ranks"
        )
    return sizes


def _in_words(sizes: list[int]) -> str:
    return str(sizes[0] if len(set(sizes)) == 1 else sizes)


def _require_equal_parts(group: Group, tensors: list[Tensor], part: Tensor, role: str) -> None:
    sizes = _sizes_of(group, tensors, [], role)
    if set(sizes) != {part.numel()}:
        raise bad_input(
            f"{role} has {_in_words(sizes)} elements for a rank; give each {part.numel()}"
        )


def _require_size(tensor: Tensor, size: int, role: str) -> None:
    if (elements := tensor.numel()) != size:
        raise bad_input(f"{role} has {elements} elements; give it the {size} of this rank's part")


def _require_alike(tensors: list[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if (tensor.dtype, tensor.device) != (like.dtype, like.device):
            raise bad_input(
                f"one tensor is {tensor.dtype} on {tensor.device}, and another {like.dtype} on"
                f" {like.device}; give a call's inputs and outputs one type and device"
            )


def _require_member(group: Group, root: int) -> None:
    if not 0 <= root < group.size:
        raise bad_input(f"the root cannot be {root}; the group has the ranks 0 to {group.size - 1}")
