"""One call starts every rank of an MPI training job, with the same bits on any number of ranks.

    dist = distinit.init(seed=42, deterministic=True)

A collective call is made by all ranks, in the same order, from one thread at a time. It releases
the GIL, answers Ctrl-C, and raises the same `Error` everywhere if the ranks' calls differ.
"""

import importlib
from types import ModuleType

from distinit._audit import Audit, fingerprint
from distinit._collectives import barrier, broadcast, broadcast_object, on_every_rank, on_rank_zero
from distinit._core import Context, ErrorKind, Gpu
from distinit._core import version as _version
from distinit._errors import DistinitWarning, Error
from distinit._random import (
    Bernoulli,
    Normal,
    RandomStream,
    Sampler,
    TruncatedNormal,
    Uniform,
    UniformInt,
)
from distinit._startup import Options, finalize, init
from distinit._sums import TreeSum, allreduce_sum, exact_sum, leaves_of

__version__ = _version()

__all__ = [
    "Audit",
    "Bernoulli",
    "Context",
    "DistinitWarning",
    "Error",
    "ErrorKind",
    "Gpu",
    "Normal",
    "Options",
    "RandomStream",
    "Sampler",
    "TreeSum",
    "TruncatedNormal",
    "Uniform",
    "UniformInt",
    "allreduce_sum",
    "barrier",
    "broadcast",
    "broadcast_object",
    "exact_sum",
    "finalize",
    "fingerprint",
    "init",
    "leaves_of",
    "on_every_rank",
    "on_rank_zero",
]


def __getattr__(name: str) -> ModuleType:
    # It imports PyTorch, so only on demand.
    if name == "torch":
        return importlib.import_module("distinit.torch")
    raise AttributeError(f"module 'distinit' has no attribute {name!r}")
