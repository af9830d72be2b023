"""Runs a collective on TensorFlow's tensors, eagerly or as a node of a graph.

The collective itself works on NumPy arrays, so the data goes through host memory. Within a
`tf.function`, such nodes run in program order, and so in the same order on all ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Arrays = list[Any]
Spec = tuple[tf.DType, tf.TensorShape]


def specs_of(tensors: Sequence[tf.Tensor], *, any_length: bool = False) -> list[Spec]:
    """The tensors' types and shapes. With `any_length`, the first dimension is left open."""

    def shape_of(tensor: tf.Tensor) -> tf.TensorShape:
        if not any_length or tensor.shape.rank is None:
            return tensor.shape
        return tf.TensorShape([None, *tensor.shape[1:]])

    return [(tensor.dtype, shape_of(tensor)) for tensor in tensors]


def run(
    operation: Callable[[Arrays], Arrays], tensors: Sequence[tf.Tensor], specs: list[Spec]
) -> list[tf.Tensor]:
    """Calls `operation` with NumPy arrays, which it must not change. Its results have `specs`."""
    inputs = [tf.cast(tensor, _numpy_compatible(tensor.dtype)) for tensor in tensors]

    def on_arrays(*values: Any) -> Arrays:
        return operation([np.asarray(one) for one in values])

    if tf.executing_eagerly():
        results = [tf.convert_to_tensor(result) for result in on_arrays(*inputs)]
    else:
        results = tf.numpy_function(
            on_arrays, inputs, [_numpy_compatible(dtype) for dtype, _ in specs]
        )
        for result, (_, shape) in zip(results, specs, strict=True):
            result.set_shape(shape)
    return [tf.cast(result, dtype) for result, (dtype, _) in zip(results, specs, strict=True)]


def differentiable(
    tensors: Sequence[tf.Tensor],
    forward: Callable[[Arrays], Arrays],
    backward: Callable[[Arrays, Arrays], Arrays],
    *,
    any_length: bool = False,
) -> list[tf.Tensor]:
    """Runs `forward` with a gradient. `backward` takes the results' gradients and the inputs."""
    count = len(tensors)

    @tf.custom_gradient
    def with_gradient(*inputs: tf.Tensor) -> Any:
        def gradient(*gradients: tf.Tensor) -> list[tf.Tensor]:
            arguments = [*map(tf.convert_to_tensor, gradients), *inputs]
            return run(
                lambda all_: backward(all_[:count], all_[count:]), arguments, specs_of(inputs)
            )

        return run(forward, inputs, specs_of(inputs, any_length=any_length)), gradient

    return list(with_gradient(*map(tf.convert_to_tensor, tensors))) if tensors else []


def _numpy_compatible(dtype: tf.DType) -> tf.DType:
    """NumPy has no bfloat16, so it travels as float32, in which distinit would add it anyway."""
    return tf.float32 if dtype == tf.bfloat16 else dtype
