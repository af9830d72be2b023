"""`gather_for_metrics` inside a loop: it returns the round's samples in order, and each once."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import concatenate, recursively_apply, send_to_device
from torch import Tensor

from distinit import _core
from distinit._collectives import allgather_object
from distinit._core import Context
from distinit._errors import bad_input
from distinit.accelerate._pass import Pass


def gather_samples(
    dist: Context, current: Pass, data: Any, device: torch.device, as_objects: bool
) -> Any:
    """Collective. `data` is a nest of tensors, or else a list with one object for each sample."""
    own = []
    if current.leaf is not None:
        trim = functools.partial(_trimmed, current)
        if _holds_only_tensors(data) and not as_objects:
            own = [(False, recursively_apply(trim, data))]
        elif isinstance(data, Sequence | Tensor) and not isinstance(data, str):
            own = [(True, trim(list(data)))]
        else:
            raise bad_input(
                f"gather_for_metrics cannot take this {type(data).__name__}; pass tensors, or a"
                " list with one object for each sample"
            )
    if dist.size > 1:
        exchange = functools.partial(
            allgather_object, dist, _on_host(own), name="gather_for_metrics"
        )
        own = [part for parts in _core.call_exempt_from_micro_batch(exchange) for part in parts]
    # An empty list may stand for tensors or for objects.
    parts = [part for _, part in own if not (isinstance(part, list) and not part)]
    if not parts or any(is_list for is_list, _ in own):
        return [item for part in parts for item in part]
    try:
        return send_to_device(concatenate(parts), device)
    except RuntimeError as error:
        raise bad_input(
            f"gather_for_metrics cannot join the ranks' tensors ({error}); give them one shape with"
            " accelerator.pad_across_processes, or pass a list with use_gather_object=True"
        ) from error


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _trimmed(current: Pass, values: Any) -> Any:
    """Scripts repeat a loss by the batch size, and expect a short last batch to be cut to size."""
    if isinstance(values, torch.Tensor):
        values = torch.atleast_1d(values.detach())
    is_full_size = len(values) == current.loader.total_batch_size
    assert current.leaf is not None
    return values[: current.step._share.lengths.get(current.leaf)] if is_full_size else values


def _on_host(data: Any) -> Any:
    # A view would be sent with all the memory that it is part of.
    return recursively_apply(lambda tensor: tensor.to("cpu", copy=True), data)
