"""The CUDA stream on which a sharded model's gradients are summed, beside the backward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class SumInput(NamedTuple):
    """A buffer of packed gradients, and the stream that has written it."""

    packed: Tensor | None
    stream: Any


class SumStream:
    """Orders the sums with the program's streams. The host never waits. On the CPU it does nothing.

    The latest sum runs while the backward pass goes on. Its input is kept until the stream that has
    made it waits for the sum, since PyTorch would otherwise reuse that memory too early.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._latest: SumInput | None = None

    def input_of(self, packed: Tensor | None) -> SumInput:
        """Call this on the stream that has written `packed`."""
        return SumInput(packed, self._stream and torch.cuda.current_stream(self._stream.device))

    @contextlib.contextmanager
    def summing(self, source: SumInput) -> Iterator[None]:
        """Queues the block's work on this stream, after the work that wrote `source`."""
        if self._stream is None:
            yield
            return
        self._release_latest()
        self._stream.wait_stream(source.stream)
        self._latest = source
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """Makes the current stream wait for all sums."""
        if self._stream is not None:
            self._release_latest()
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def _release_latest(self) -> None:
        if self._latest is not None:
            self._latest.stream.wait_stream(self._stream)
            self._latest = None
