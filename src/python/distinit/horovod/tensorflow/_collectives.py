"""Horovod's collectives for TensorFlow. Arguments for a device or scope have no effect."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from distinit.horovod import _gradients, _operations
from distinit.horovod._basics import Average, missing
from distinit.horovod._compression import compressed
from distinit.horovod._operations import Reduction
from distinit.horovod._process_sets import ProcessSet, global_process_set
from distinit.horovod.tensorflow import _graph
from distinit.horovod.tensorflow._compression import Compression
from distinit.horovod.tensorflow._graph import Arrays

__all__ = [
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "grouped_allgather",
    "grouped_allreduce",
    "reducescatter",
]

broadcast_global_variables = missing(
    "TensorFlow 1 API", "use broadcast_variables(model.variables, 0)"
)


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> tf.Tensor:
    """Returns the ranks' average, or the result of `op`. `IndexedSlices` become dense."""
    reduction = Reduction.of(average, op, prescale_factor, postscale_factor)
    return reduced([tensor], reduction, compression, name, process_set)[0]


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[tf.Tensor]:
    reduction = Reduction.of(average, op, prescale_factor, postscale_factor)
    return reduced(tensors, reduction, compression, name, process_set)


def reduced(
    tensors: Sequence[Any],
    reduction: Reduction,
    compression: Any,
    name: str | None,
    process_set: ProcessSet,
) -> list[tf.Tensor]:
    sent, decompressed = compressed(compression, list(map(tf.convert_to_tensor, tensors)))
    totals = _graph.differentiable(
        sent,
        lambda arrays: _operations.allreduce(arrays, reduction, name, process_set, list).wait(),
        lambda gradients, _inputs: _gradients.of_allreduce(gradients, reduction, process_set),
    )
    return decompressed(totals)


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Returns this rank's rows of the average or sum. The first ranks get the rows left over."""
    reduction = Reduction.of(None, op, prescale_factor, postscale_factor)
    sent, decompressed = compressed(compression, [tf.convert_to_tensor(tensor)])
    shards = _graph.differentiable(
        sent,
        lambda arrays: _operations.reducescatter(arrays, reduction, name, process_set, list).wait(),
        lambda gradients, _inputs: _gradients.of_reducescatter(gradients, reduction, process_set),
        any_length=True,
    )
    return decompressed(shards)[0]


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Returns the ranks' tensors, joined along the first dimension, whose length may differ."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    return _graph.differentiable(
        tensors,
        lambda arrays: _operations.allgather(arrays, name, process_set, list).wait(),
        lambda gradients, inputs: _gradients.of_allgather(
            gradients, [one.shape for one in inputs], process_set
        ),
        any_length=True,
    )


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Returns `root_rank`'s tensor. `root_rank` is a rank of the job, even in a process set."""
    return _broadcast([tensor], root_rank, name, process_set)[0]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Assigns `root_rank`'s values to the variables of TensorFlow or Keras."""
    targets = list(variables)
    values = _broadcast(targets, root_rank, None, process_set)
    for variable, value in zip(targets, values, strict=True):
        variable.assign(value)


def _broadcast(
    tensors: Sequence[Any], root_rank: int, name: str | None, process_set: ProcessSet
) -> list[tf.Tensor]:
    def forward(arrays: Arrays) -> Any:
        copies = [values.copy() for values in arrays]
        return _operations.broadcast(copies, root_rank, name, process_set, list).wait()

    return _graph.differentiable(
        tensors,
        forward,
        lambda gradients, _inputs: _gradients.of_broadcast(gradients, root_rank, process_set),
    )


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank r, or equal parts, and returns the received rows.

    With `splits`, it also returns how many came from each rank.
    """
    counts = [] if splits is None else [tf.convert_to_tensor(splits)]

    def forward(arrays: Arrays) -> Any:
        rows_per_rank = arrays[1].tolist() if counts else None
        return _operations.alltoall(arrays[0], rows_per_rank, name, process_set, list).wait()

    def backward(arrays: Arrays) -> Arrays:
        gradient, received, length = arrays
        return [_gradients.of_alltoall(gradient, received.tolist(), int(length), process_set)]

    @tf.custom_gradient
    def with_gradient(values: tf.Tensor) -> Any:
        specs = [*_graph.specs_of([values], any_length=True), (tf.int32, tf.TensorShape([None]))]
        rows, received = _graph.run(forward, [values, *counts], specs)

        def gradient(of_rows: tf.Tensor, _of_counts: object) -> tf.Tensor:
            arguments = [tf.convert_to_tensor(of_rows), received, tf.shape(values)[0]]
            return _graph.run(backward, arguments, _graph.specs_of([values]))[0]

        return (rows, received), gradient

    rows, received = with_gradient(tf.convert_to_tensor(tensor))
    return (rows, received) if counts else rows


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns `root_rank`'s object, which travels as a pickle."""
    return _operations.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(
    obj: Any,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns every rank's object, by rank."""
    return _operations.allgather_object(obj, name, process_set)
