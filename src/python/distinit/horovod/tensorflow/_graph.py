"""Runs an operation on TensorFlow's tensors, eagerly or as a node of a graph.

The data goes through the host. Within a `tf.function`, such nodes run in the order of the program.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Arrays = list[Any]
Form = tuple[tf.DType, tf.TensorShape]


def forms_of(tensors: Sequence[tf.Tensor], *, any_length: bool = False) -> list[Form]:
    def shape_of(tensor: tf.Tensor) -> tf.TensorShape:
        if not any_length or tensor.shape.rank is None:
            return tensor.shape
        return tf.TensorShape([None, *tensor.shape[1:]])

    return [(tensor.dtype, shape_of(tensor)) for tensor in tensors]


def run(
    operation: Callable[[Arrays], Arrays], tensors: Sequence[tf.Tensor], forms: list[Form]
) -> list[tf.Tensor]:
    """`operation` gets NumPy's arrays, which it must not change, and its results have `forms`."""
    inputs = [tf.cast(tensor, _carrier_of(tensor.dtype)) for tensor in tensors]

    def on_arrays(*values: Any) -> Arrays:
        return operation([np.asarray(one) for one in values])

    if tf.executing_eagerly():
        results = [tf.convert_to_tensor(result) for result in on_arrays(*inputs)]
    else:
        results = tf.numpy_function(on_arrays, inputs, [_carrier_of(dtype) for dtype, _ in forms])
        for result, (_, shape) in zip(results, forms, strict=True):
            result.set_shape(shape)
    return [tf.cast(result, dtype) for result, (dtype, _) in zip(results, forms, strict=True)]


def differentiable(
    tensors: Sequence[tf.Tensor],
    forward: Callable[[Arrays], Arrays],
    backward: Callable[[Arrays, Arrays], Arrays],
    *,
    any_length: bool = False,
) -> list[tf.Tensor]:
    """`forward` gives a result for each tensor. `backward` gets their gradients, and the inputs."""
    count = len(tensors)

    @tf.custom_gradient
    def with_gradient(*inputs: tf.Tensor) -> Any:
        def gradient(*gradients: tf.Tensor) -> list[tf.Tensor]:
            arguments = [*map(tf.convert_to_tensor, gradients), *inputs]
            return run(
                lambda all_: backward(all_[:count], all_[count:]), arguments, forms_of(inputs)
            )

        return run(forward, inputs, forms_of(inputs, any_length=any_length)), gradient

    return list(with_gradient(*map(tf.convert_to_tensor, tensors))) if tensors else []


def _carrier_of(dtype: tf.DType) -> tf.DType:
    """NumPy has no bfloat16. distinit would add those as float32 too."""
    return tf.float32 if dtype == tf.bfloat16 else dtype
