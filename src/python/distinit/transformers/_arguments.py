"""Gives `TrainingArguments` their rank and device from distinit."""

import functools
from collections.abc import Callable

import torch
from transformers import TrainingArguments

from distinit._core import Context, has_exec_ended_mpi
from distinit._patching import require_attributes, wrap
from distinit.accelerate._state import describe_job
from distinit.torch._training import start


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
    args.distributed_state = describe_job(dist, uses_cpu=args.use_cpu)
    place = args.distributed_state.device
    args._n_gpu = int(place.type != "cpu")
    vars(args)["_setup_devices"] = place
    return dist


def _start_for(args: TrainingArguments) -> Context:
    """Starts distinit with the seed and timeout of `args`, whose defaults may still be unset."""
    compiles = args.torch_compile or args.torch_compile_backend or args.torch_compile_mode
    # Transformers turns TF32 on for a compiled model.
    wants_tf32 = compiles if args.tf32 is None else args.tf32
    return start(args.seed, args.ddp_timeout_delta, wants_tf32=bool(wants_tf32))
