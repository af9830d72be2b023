"""Lets a rank without a micro-batch run the script's forward pass, and leaves no trace of it."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from distinit.torch._restoring import model_restored
from distinit.torch._sharding import units

# Parameters beyond this total are not copied after a rank's last micro-batch. The step then gives
# them what micro-batch 0 has written, and the next one would notice any other write.
_MOST_PARAMETER_BYTES = 64 << 20


@contextlib.contextmanager
def dummy_pass(module: torch.nn.Module, *, precedes_micro_batch: bool) -> Iterator[None]:
    """Undoes what the block does to `module`, and frees its activations without a backward pass."""
    budget = math.inf if precedes_micro_batch else _MOST_PARAMETER_BYTES
    activations: list[Tensor] = []

    def keep(activation: Tensor) -> int:
        activations.append(activation.detach())
        return len(activations) - 1

    with model_restored(module, budget):
        try:
            with torch.autograd.graph.saved_tensors_hooks(keep, activations.__getitem__):
                yield
        finally:
            activations.clear()
            units.forget_pass(module)
