"""The part of Horovod's API that is the same for every framework.

It has `init`, the queries for ranks and features, and the reduction operators.
"""

import atexit
import enum
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

from distinit import _core, _log, _startup
from distinit._errors import Error
from distinit._sums import exact_sum
from distinit.horovod import _process_sets
from distinit.horovod._process_sets import (
    ProcessSet,
    add_process_set,
    context,
    global_process_set,
    is_initialized,
    remove_process_set,
)

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]


class ReduceOp(enum.IntEnum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = ReduceOp

HorovodInternalError = Error

_is_homogeneous = True


def init(
    comm: Any = None, process_sets: Sequence[ProcessSet] | Literal["dynamic"] | None = None
) -> None:
    """Collective. Starts distinit unless `distinit.init()` has, and seeds nothing.

    `comm` is a communicator of mpi4py, or a list of ranks. Process sets can always be added later.
    """
    global _is_homogeneous
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets cannot be {process_sets!r}; pass a list, or "dynamic"')
        process_sets = None
    if not is_initialized():
        dist = _startup.init_for_script(_communicator_of(comm))
        _is_homogeneous = not exact_sum(
            dist, dist.local_size * dist.node_count != dist.size, name="hvd.init"
        )
        if dist.gpus and dist.gpus[0].ordinal != dist.local_rank:
            _log.warn(
                f"this rank's GPU is device {dist.gpus[0].ordinal}, and not hvd.local_rank(), which"
                f" is {dist.local_rank}. It is current already, so let the script choose none; or"
                " show every rank the host's GPUs in CUDA_VISIBLE_DEVICES"
            )
        # The script may exit without waiting for an operation that the other ranks need.
        atexit.register(shutdown)
    else:
        dist = context()
    _process_sets.begin(dist, process_sets or [])


def _communicator_of(comm: Any) -> Any:
    if not isinstance(comm, Sequence):
        return comm
    if not comm:
        return None
    from mpi4py.MPI import COMM_WORLD

    if COMM_WORLD.rank not in comm:
        raise ValueError(f"rank {COMM_WORLD.rank} is not in {comm}; call hvd.init() only on those")
    return COMM_WORLD.Create_group(COMM_WORLD.group.Incl(comm))


def shutdown() -> None:
    """Forgets the process sets. MPI runs until the script ends, so `init` can be called again."""
    if not _core.is_child_process():
        _process_sets.end()


def rank() -> int:
    return context().rank


def size() -> int:
    return context().size


def local_rank() -> int:
    return context().local_rank


def local_size() -> int:
    return context().local_size


def cross_rank() -> int:
    return context().cross_rank


def cross_size() -> int:
    return context().cross_size


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of ranks."""
    context()  # Raises before `init`.
    return _is_homogeneous


def mpi_threads_supported() -> bool:
    context()  # Raises before `init`.
    return _core.allows_concurrent_calls()


def cuda_built() -> bool:
    return _core.built_with_cuda()


def nccl_built() -> int:
    """1 or 0. NCCL is loaded at run time, so no version belongs to the build."""
    return int(cuda_built())


def mpi_built() -> bool:
    return True


def gloo_built() -> bool:
    return False


mpi_enabled = mpi_built
gloo_enabled = ddl_built = ccl_built = rocm_built = gloo_built


def missing(feature: str, remedy: str) -> Callable[..., NoReturn]:
    """Returns a function that raises, in place of a feature of Horovod that distinit lacks."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(f"distinit.horovod has no {feature}; {remedy}")

    return refuse


join = missing("join()", "give all ranks as many steps, as DistributedSampler does")
start_timeline = stop_timeline = missing("timeline", "use the framework's profiler")
refuse_adasum = missing("Adasum", "use op=hvd.Average")


class _Elastic:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        missing("elastic training", "save checkpoints, and start the job again")()


elastic = _Elastic()
