"""Horovod's collectives for PyTorch.

Ranks match operations by their `name`, in any order; unnamed operations are matched in order.
A function that ends in `_` works in place. An `_async` form returns a handle, and has no gradient.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from distinit.horovod import _gradients, _operations
from distinit.horovod._basics import Average
from distinit.horovod._compression import compressed
from distinit.horovod._negotiation import Handle
from distinit.horovod._operations import Reduction
from distinit.horovod._process_sets import ProcessSet, global_process_set
from distinit.horovod.torch._autograd import differentiable, plain, refuse_sparse
from distinit.horovod.torch._compression import Compression

__all__ = [
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]

Tensors = Sequence[Tensor]

_only = operator.itemgetter(0)
sparse_allreduce_async = refuse_sparse


def poll(handle: Handle[Any]) -> bool:
    """Whether `synchronize` would return at once."""
    return handle.test()


def synchronize(handle: Handle[Any]) -> Any:
    """Waits for the operation, and returns its result."""
    return handle.wait()


def barrier(process_set: ProcessSet = global_process_set) -> None:
    _operations.barrier(process_set)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the ranks' average, unless `op` is another."""
    factors = prescale_factor, postscale_factor
    return grouped_allreduce([tensor], average, name, compression, op, *factors, process_set)[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    factors = prescale_factor, postscale_factor
    return allreduce_async_(tensor, average, name, op, *factors, process_set).wait()


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    reduction = Reduction.of(average, op, prescale_factor, postscale_factor)
    return _operations.allreduce(plain([tensor]), reduction, name, process_set, _only)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    reduction = Reduction.of(average, op, prescale_factor, postscale_factor)
    return _operations.allreduce(
        plain([tensor]), reduction, name, process_set, lambda _: tensor, in_place=True
    )


def grouped_allreduce(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    reduction = Reduction.of(average, op, prescale_factor, postscale_factor)
    return _compressed(
        tensors,
        compression,
        lambda sent: _operations.allreduce(plain(sent), reduction, name, process_set, list),
        lambda gradients: _gradients.of_allreduce(gradients, reduction, process_set),
    )


def grouped_allreduce_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    factors = prescale_factor, postscale_factor
    return grouped_allreduce_async_(tensors, average, name, op, *factors, process_set).wait()


def grouped_allreduce_async(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Tensor]]:
    reduction = Reduction.of(average, op, prescale_factor, postscale_factor)
    return _operations.allreduce(plain(tensors), reduction, name, process_set, list)


def grouped_allreduce_async_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Tensor]]:
    reduction = Reduction.of(average, op, prescale_factor, postscale_factor)
    return _operations.allreduce(
        plain(tensors), reduction, name, process_set, lambda _: list(tensors), in_place=True
    )


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this rank's rows of the average or sum. The first ranks get the rows left over."""
    factors = prescale_factor, postscale_factor
    return grouped_reducescatter([tensor], name, compression, op, process_set, *factors)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[Tensor]:
    reduction = Reduction.of(None, op, prescale_factor, postscale_factor)
    return _operations.reducescatter(plain([tensor]), reduction, name, process_set, _only)


def grouped_reducescatter(
    tensors: Tensors,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    reduction = Reduction.of(None, op, prescale_factor, postscale_factor)
    return _compressed(
        tensors,
        compression,
        lambda sent: _operations.reducescatter(plain(sent), reduction, name, process_set, list),
        lambda gradients: _gradients.of_reducescatter(gradients, reduction, process_set),
    )


def grouped_reducescatter_async(
    tensors: Tensors,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[list[Tensor]]:
    reduction = Reduction.of(None, op, prescale_factor, postscale_factor)
    return _operations.reducescatter(plain(tensors), reduction, name, process_set, list)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Returns the ranks' tensors, joined along the first dimension, whose length may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[Tensor]:
    return _operations.allgather(plain([tensor]), name, process_set, _only)


def grouped_allgather(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    shapes = [tensor.shape for tensor in plain(tensors)]
    return differentiable(
        tensors,
        lambda sent: grouped_allgather_async(sent, name, process_set),
        lambda gradients: _gradients.of_allgather(gradients, shapes, process_set),
    )


def grouped_allgather_async(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[list[Tensor]]:
    return _operations.allgather(plain(tensors), name, process_set, list)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns a copy of `root_rank`'s tensor. That is a rank of the job, also in a process set."""
    return differentiable(
        [tensor],
        lambda sent: _broadcast_copies(sent, root_rank, name, process_set, list),
        lambda gradients: _gradients.of_broadcast(gradients, root_rank, process_set),
    )[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    return broadcast_async_(tensor, root_rank, name, process_set).wait()


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    return _broadcast_copies([tensor], root_rank, name, process_set, _only)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    return _operations.broadcast(plain([tensor]), root_rank, name, process_set, lambda _: tensor)


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank r, or equal parts, and returns the rows that came.

    With `splits`, it also returns how many came from each rank.
    """
    received, length = [], (len(tensor) if plain([tensor])[0].ndim else 0)

    def keep_counts(results: list[Tensor]) -> list[Tensor]:
        received.append(results.pop())
        return results

    [rows] = differentiable(
        [tensor],
        lambda sent: _operations.alltoall(
            plain(sent)[0], _listed(splits), name, process_set, keep_counts
        ),
        lambda gradients: [
            _gradients.of_alltoall(gradients[0], received[0].tolist(), length, process_set)
        ],
    )
    return rows if splits is None else (rows, received[0])


def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[tuple[Tensor, Tensor]]:
    """Its result is always the rows and their counts."""
    return _operations.alltoall(plain([tensor])[0], _listed(splits), name, process_set, tuple)


def _listed(splits: Any) -> Any:
    return splits.tolist() if hasattr(splits, "tolist") else splits


def _broadcast_copies(tensors: Tensors, *arguments: Any) -> Handle[Any]:
    return _operations.broadcast([tensor.clone() for tensor in plain(tensors)], *arguments)


def _compressed(tensors: Tensors, compression: Any, start: Any, backward: Any) -> list[Tensor]:
    sent, decompressed = compressed(compression, tensors)
    return decompressed(differentiable(sent, start, backward))
