"""Tells Accelerate about the job. Callbacks see the real job, and Trainer sees a job of one rank.

A Trainer that believes itself alone does not wrap the model, shard a loader or scale the loss by
the number of ranks. It still knows its rank, so that only one rank saves and logs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from accelerate.data_loader import DataLoaderAdapter
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, operations, parse_flag_from_env
from transformers import TrainingArguments

from distinit._core import Context, has_exec_ended_mpi
from distinit._patching import replaced, require_attributes, wrap
from distinit.torch._rank import device
from distinit.torch._training import start, unsupported


def take_over_device_setup() -> None:
    """Makes `TrainingArguments` start distinit. They would otherwise take GPU 0 or start Gloo.

    Only the stock Trainer can run under `distinit exec --torch`, so they are left alone there.
    """
    require_attributes(TrainingArguments, "_setup_devices")
    stock_set_up = TrainingArguments._setup_devices.func

    def post_init(stock_post_init: Callable[..., None], args: TrainingArguments) -> None:
        # Checking bf16 starts CUDA, after which a rank can no longer be given its own GPU.
        if not has_exec_ended_mpi():
            _start_for(args)
        stock_post_init(args)

    def set_up(args: TrainingArguments) -> torch.device:
        if has_exec_ended_mpi():
            return stock_set_up(args)
        join_job(args)
        return args.device

    wrap(TrainingArguments, "__post_init__", post_init)
    # Transformers caches this property, and `wrap` handles only methods.
    TrainingArguments._setup_devices = functools.cached_property(set_up)
    TrainingArguments._setup_devices.__set_name__(TrainingArguments, "_setup_devices")


def join_job(args: TrainingArguments) -> Context:
    """Starts distinit, and fills in Accelerate's state and `args`. The first call is collective."""
    dist = _start_for(args)
    on_cpu = args.use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")
    place = torch.device("cpu") if on_cpu else device(dist)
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
    args.distributed_state = PartialState()
    args._n_gpu = int(place.type != "cpu")
    vars(args)["_setup_devices"] = place
    return dist


def _start_for(args: TrainingArguments) -> Context:
    """Starts distinit with the seed and timeout of `args`, whose defaults may still be unset."""
    compiles = args.torch_compile or args.torch_compile_backend or args.torch_compile_mode
    # Transformers turns TF32 on for a compiled model.
    wants_tf32 = compiles if args.tf32 is None else args.tf32
    return start(args.seed, args.ddp_timeout_delta, wants_tf32=bool(wants_tf32))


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
        "it would cover this rank's micro-batches alone. Compute metrics in compute_metrics. For a"
        " loss over all micro-batches, call torch.distributed.all_gather, with one rank for each",
    )


def _set_size(size: int) -> None:
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state:
            state.update(_size_fields(size))


def _size_fields(size: int) -> dict[str, Any]:
    # MULTI_CPU is used on GPUs too, since MULTI_GPU takes the local rank for a device's number.
    kind = DistributedType.MULTI_CPU if size > 1 else DistributedType.NO
    return {"num_processes": size, "distributed_type": kind}
