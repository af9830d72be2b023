"""Horovod's compressors, which convert a tensor before its reduction and back afterwards.

Any class with the two methods of `NoneCompressor` is a compressor.
"""

from collections.abc import Callable, Sequence
from typing import Any

from distinit._arrays import Array


class NoneCompressor:
    @staticmethod
    def compress(tensor: Array) -> tuple[Array, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Array, ctx: Any) -> Array:
        return tensor


def compressed(
    compression: Any, tensors: Sequence[Array]
) -> tuple[list[Array], Callable[[Sequence[Array]], list[Array]]]:
    """Returns the compressed tensors, and a function that decompresses the reduced ones."""
    pairs = [compression.compress(tensor) for tensor in tensors]
    contexts = [ctx for _, ctx in pairs]

    def decompressed(results: Sequence[Array]) -> list[Array]:
        return [compression.decompress(*pair) for pair in zip(results, contexts, strict=True)]

    return [sent for sent, _ in pairs], decompressed
