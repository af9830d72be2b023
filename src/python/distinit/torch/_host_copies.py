"""Brings a step's results from the GPU to the host, without a wait for each of them."""

import torch
from torch import Tensor


def start_copy_to_host(tensor: Tensor) -> Tensor:
    """Do not read the copy before a later `EndOfCopies` has been waited for."""
    return tensor.detach().to("cpu", non_blocking=tensor.is_cuda)


class EndOfCopies:
    """Marks the copies that have been started so far on the current stream of a rank's device."""

    def __init__(self, device: torch.device) -> None:
        is_in_use = device.type == "cuda" and torch.cuda.is_initialized()
        self._event = torch.cuda.current_stream(device).record_event() if is_in_use else None

    def wait(self) -> None:
        """It returns at once if the host has waited for the GPU in the meantime."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
