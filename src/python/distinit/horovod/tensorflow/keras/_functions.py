"""Horovod's functions for Keras.

They call those for TensorFlow, whose arguments are in another order, and return NumPy values.
"""

from typing import Any

import keras

import distinit.horovod.tensorflow as hvd
from distinit import _log
from distinit.horovod._basics import Average, missing
from distinit.horovod._process_sets import ProcessSet, global_process_set
from distinit.horovod.tensorflow._collectives import (
    allgather_object,
    broadcast_global_variables,
    broadcast_object,
)
from distinit.horovod.tensorflow._compression import Compression

__all__ = [
    "DistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "load_model",
    "reducescatter",
]


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    return hvd.DistributedOptimizer(
        optimizer,
        compression=compression,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
    )


def load_model(
    filepath: Any,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and makes its optimizer a `DistributedOptimizer`."""
    known = {kind.__name__: kind for kind in custom_optimizers or []} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
        if passes := model.optimizer.gradient_accumulation_steps:
            _log.warn(
                f"the loaded optimizer averages {passes} passes. If it was saved with"
                " backward_passes_per_step, it added them; then raise the learning rate to match"
            )
    return model


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    return hvd.allreduce(
        value,
        average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        name=name,
    ).numpy()


def allgather(value: Any, name: str | None = None) -> Any:
    return hvd.allgather(value, name).numpy()


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return hvd.broadcast(value, root_rank, name).numpy()


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    return hvd.reducescatter(value, op=op, name=name).numpy()


if keras.backend.backend() != "tensorflow":
    missing(f"Keras on {keras.backend.backend()}", "set KERAS_BACKEND=tensorflow")()
