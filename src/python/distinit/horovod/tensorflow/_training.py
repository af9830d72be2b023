"""Horovod's wrappers for a gradient tape and an optimizer, which average gradients over ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from distinit.horovod._basics import Average, missing
from distinit.horovod._operations import Reduction
from distinit.horovod._process_sets import ProcessSet, bad_value, global_process_set, negotiator_of
from distinit.horovod.tensorflow._collectives import reduced
from distinit.horovod.tensorflow._compression import Compression

__all__ = ["DistributedGradientTape", "DistributedOptimizer"]


@dataclass(frozen=True)
class _Reducer:
    reduction: Reduction
    compression: Any
    process_set: ProcessSet

    def __call__(self, gradients: Sequence[Any]) -> list[Any]:
        """Reduces the gradients. A None stays None, and must be at the same place on all ranks."""
        if self.process_set.included() is False or negotiator_of(self.process_set).group.size == 1:
            return list(gradients)
        present = [gradient for gradient in gradients if gradient is not None]
        absent = [index for index, gradient in enumerate(gradients) if gradient is None]
        reduction = replace(self.reduction, note=f"None at {absent}" if absent else "")
        totals = iter(reduced(present, reduction, self.compression, None, self.process_set))
        return [None if gradient is None else next(totals) for gradient in gradients]


class _Tape:
    def __init__(self, tape: tf.GradientTape, reduce: _Reducer) -> None:
        self._tape = tape
        self._reduce = reduce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def __enter__(self) -> "_Tape":
        self._tape.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._tape.__exit__(*error)

    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        local = self._tape.gradient(target, sources, *args, **kwargs)
        return tf.nest.pack_sequence_as(local, self._reduce(tf.nest.flatten(local)))


def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns a tape whose `gradient` is collective, and gives the ranks' average or sum."""
    reduction = Reduction.of_gradients(op, gradient_predivide_factor)
    return _Tape(gradtape, _Reducer(reduction, compression, process_set))


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Changes a Keras 3 optimizer in place, so that it reduces gradients before applying them."""
    base = type(optimizer)
    if not (hasattr(optimizer, "apply") and hasattr(optimizer, "gradient_accumulation_steps")):
        missing(f"optimizers like {base.__name__}", "use one of Keras 3")()
    if hasattr(base, "is_distributed"):
        raise bad_value("this optimizer is a DistributedOptimizer already; wrap it once")
    reduce = _Reducer(
        Reduction.of_gradients(op, gradient_predivide_factor), compression, process_set
    )
    _accumulate(optimizer, backward_passes_per_step)
    # Keras takes the mean of the passes, and Horovod by default their sum.
    factor = 1 if average_aggregated_gradients else backward_passes_per_step

    def apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        totals = reduce(grads)
        if factor != 1:
            totals = [None if one is None else tf.convert_to_tensor(one) * factor for one in totals]
        return base.apply(self, totals, trainable_variables)

    # The subclass keeps the plain class's name, so that a saved model loads without distinit.
    members = {"apply": apply, "is_distributed": True, "__module__": base.__module__}
    optimizer.__class__ = type(base.__name__, (base,), members)
    return optimizer


def _accumulate(optimizer: Any, passes: int) -> None:
    if passes < 1:
        raise bad_value(f"backward_passes_per_step cannot be {passes}; pass 1 or more")
    if passes == 1:
        return
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if inner.built or inner.gradient_accumulation_steps:
        raise bad_value(
            "backward_passes_per_step needs a new optimizer without gradient_accumulation_steps;"
            " set only one of the two, before the first step"
        )
    inner.gradient_accumulation_steps = passes
