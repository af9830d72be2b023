"""A compressor converts a tensor for its reduction, and back. Any class like this one will do."""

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
    """What to send, and a function that converts the results."""
    pairs = [compression.compress(tensor) for tensor in tensors]
    contexts = [ctx for _, ctx in pairs]

    def decompressed(results: Sequence[Array]) -> list[Array]:
        return [compression.decompress(*pair) for pair in zip(results, contexts, strict=True)]

    return [sent for sent, _ in pairs], decompressed
