"""One call starts every rank of an MPI training job, with the same bits on any number of ranks.

    dist = distinit.init(seed=42, deterministic=True)

A collective call is made by all ranks of a group, in the same order, from one thread at a time. It
releases the GIL, answers Ctrl-C, and raises the same `Error` everywhere if the ranks' calls differ.
The context is the group of all ranks.
"""

import importlib
from types import ModuleType

# This import comes first, because it finds the extension module that the others need.
from distinit import _mpi  # noqa: F401
from distinit._audit import Audit, fingerprint
from distinit._collectives import (
    allgather,
    allgather_async,
    allgather_object,
    alltoall,
    alltoall_async,
    barrier,
    barrier_async,
    broadcast,
    broadcast_async,
    broadcast_object,
    on_every_rank,
    on_rank_zero,
)
from distinit._core import Context, ErrorKind, Gpu
from distinit._core import version as _version
from distinit._errors import DistinitWarning, Error
from distinit._groups import Group
from distinit._point_to_point import receive, receive_async, send, send_async
from distinit._random import (
    Bernoulli,
    Normal,
    RandomStream,
    Sampler,
    TruncatedNormal,
    Uniform,
    UniformInt,
)
from distinit._reductions import (
    allreduce,
    allreduce_async,
    allreduce_sum,
    reduce_scatter_sum,
    reduce_scatter_sum_async,
)
from distinit._startup import Options, finalize, init
from distinit._stopping import should_stop
from distinit._sums import TreeSum, exact_sum, leaves_of
from distinit._work import Work

__version__ = _version()

__all__ = [
    "Audit",
    "Bernoulli",
    "Context",
    "DistinitWarning",
    "Error",
    "ErrorKind",
    "Gpu",
    "Group",
    "Normal",
    "Options",
    "RandomStream",
    "Sampler",
    "TreeSum",
    "TruncatedNormal",
    "Uniform",
    "UniformInt",
    "Work",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_async",
    "allreduce_sum",
    "alltoall",
    "alltoall_async",
    "barrier",
    "barrier_async",
    "broadcast",
    "broadcast_async",
    "broadcast_object",
    "exact_sum",
    "finalize",
    "fingerprint",
    "init",
    "leaves_of",
    "on_every_rank",
    "on_rank_zero",
    "receive",
    "receive_async",
    "reduce_scatter_sum",
    "reduce_scatter_sum_async",
    "send",
    "send_async",
    "should_stop",
]


def __getattr__(name: str) -> ModuleType:
    # Each of these submodules imports its framework, so it is loaded only on demand.
    if name in ("torch", "transformers", "lightning", "accelerate", "trl"):
        return importlib.import_module(f"distinit.{name}")
    raise AttributeError(f"module 'distinit' has no attribute {name!r}")
