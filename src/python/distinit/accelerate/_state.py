"""Tells Accelerate about the job. Scripts see the real job, and stock code sees a job of one rank.

Code that believes itself alone does not wrap the model, shard a loader or scale the loss by the
number of ranks. It still knows its rank, so that only one rank saves and logs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from accelerate.data_loader import DataLoaderAdapter
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, operations, parse_flag_from_env

from distinit._core import Context
from distinit._patching import replaced
from distinit.torch._rank import device
from distinit.torch._training import unsupported

WHY_NO_SHARDING = "its sums depend on the number of ranks; shard with FSDP2"


def describe_job(dist: Context, *, uses_cpu: bool) -> PartialState:
    """Fills in Accelerate's state, which would otherwise take GPU 0 or start Gloo."""
    uses_cpu = uses_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")
    place = torch.device("cpu") if uses_cpu else device(dist)
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState._shared_state.update(
        _cpu=place.type == "cpu",
        backend=torch.distributed.get_backend() if torch.distributed.is_initialized() else None,
        debug=False,
        device=place,
        fork_launched=False,
        process_index=dist.rank,
        local_process_index=dist.local_rank,
        **_size_fields(dist.size),
    )
    return PartialState()


def plain_loader(loader: Any) -> Any:
    return loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader


@contextlib.contextmanager
def seen_as_job_of(size: int) -> Iterator[None]:
    """Makes Accelerate report `size` ranks within the block."""
    before = PartialState().num_processes
    _set_size(size)
    try:
        yield
    finally:
        _set_size(before)


@contextlib.contextmanager
def seen_as_only_rank() -> Iterator[None]:
    """Also makes this process rank 0, so that code which makes a loader shards nothing."""
    with seen_as_job_of(1), replaced(PartialState(), process_index=0, local_process_index=0):
        yield


def without_collectives() -> contextlib.AbstractContextManager[None]:
    """Refuses Accelerate's collectives within a micro-batch, where they would cover one rank.

    Each of them first calls `PartialState`, however it was imported, so that name is replaced.
    """
    return replaced(operations, PartialState=_refuse_collective)


def _refuse_collective() -> NoReturn:
    raise unsupported(
        "a collective of Accelerate inside a micro-batch, such as accelerator.gather,",
        "it would cover this rank's micro-batches alone. Compute metrics in compute_metrics, or"
        " keep them in the Trainer's merged_attributes. For a loss over all micro-batches, call"
        " torch.distributed.all_gather, with one rank for each",
    )


def _set_size(size: int) -> None:
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state:
            state.update(_size_fields(size))


def _size_fields(size: int) -> dict[str, Any]:
    # MULTI_CPU is used on GPUs too, since MULTI_GPU takes the local rank for a device's number.
    kind = DistributedType.MULTI_CPU if size > 1 else DistributedType.NO
    return {"num_processes": size, "distributed_type": kind}
