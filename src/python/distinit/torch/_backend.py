"""The `torch.distributed` back end "distinit".

PyTorch creates one `Backend` for each of its process groups, and calls the methods by these names.
They only unpack PyTorch's arguments. `_backend_operations.py` has the operations themselves.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed
from torch import Tensor
from torch._C._distributed_c10d import Backend as BackendBase

from distinit import _core, _startup
from distinit._collectives import barrier_async, broadcast_async
from distinit._core import Group
from distinit._errors import bad_input
from distinit._work import Work
from distinit.torch import _async_save
from distinit.torch import _backend_operations as operations
from distinit.torch._backend_work import BackendWork, WorkQueue, notice_futures_for_python
from distinit.torch._internals import is_in_backward_pass

NAME = "distinit"
# What messages call a collective that starts in PyTorch's C++.
FROM_CPP = "a functional or compiled collective"

Tensors = list[Tensor]
Operation = Callable[..., Work[Any]]


def is_supported() -> bool:
    """Whether this PyTorch lets a back end be written in Python."""
    return hasattr(BackendBase, "all_gather_single")


def register() -> None:
    torch.distributed.Backend.register_backend(
        NAME, _create, extended_api=True, devices=["cpu", "cuda"]
    )


def _create(request: Any, _options: object) -> "Backend":
    """Creates the back end of a process group. PyTorch calls this only on the group's members."""
    if not is_supported():
        raise bad_input(
            f'the back end "distinit" cannot run on PyTorch {torch.__version__}; use 2.16 or newer'
        )
    dist = _startup.init_for_script()
    ranks = list(request.global_ranks_in_group) or list(range(request.group_size))
    if max(ranks) >= dist.size or ranks[request.group_rank] != dist.rank:
        raise bad_input(
            f"PyTorch takes this for rank {ranks[request.group_rank]}, but it is {dist.rank} of"
            f" {dist.size} in MPI; leave the ranks to the launcher"
        )
    _startup.honour_timeout(dist, request.timeout, may_shorten=False)
    _async_save.separate_saves_on(Backend)
    notice_futures_for_python()
    return Backend(_core.subgroup(dist, ranks, f"torch/{request.group_id}"), ranks, request)


class Collectives:
    """The operations of a PyTorch back end, on one of distinit's groups."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._collectives = WorkQueue()

    def barrier(self, _options: object = None) -> BackendWork:
        return self._start([], barrier_async, [()])

    def monitored_barrier(self, *_options: object) -> None:
        self.barrier().wait()

    def broadcast(self, tensors: Tensors, options: Any) -> BackendWork:
        calls = [(tensor.data, options.rootRank) for tensor in tensors]
        return self._start(tensors, broadcast_async, calls)

    def allreduce(self, tensors: Tensors, options: Any) -> BackendWork:
        calls = [(tensor, options.reduceOp, None) for tensor in tensors]
        return self._start(tensors, operations.reduce, calls)

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: Tensors, options: Any) -> BackendWork:
        calls = [(tensor, options.reduceOp, options.rootRank) for tensor in tensors]
        return self._start(tensors, operations.reduce, calls)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, _options: Any) -> BackendWork:
        return self._start(outputs[0], operations.allgather, [(outputs[0], inputs[0])])

    def all_gather_single(self, output: Tensor, tensor: Tensor, options: Any) -> BackendWork:
        return self.all_gather_single_coalesced([output], [tensor], options)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, _options: Any
    ) -> BackendWork:
        calls = [([output], tensor) for output, tensor in zip(outputs, inputs, strict=True)]
        return self._start(outputs, operations.allgather, calls)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any) -> BackendWork:
        call = outputs[0], inputs[0], options.reduceOp
        return self._start(outputs, operations.reduce_scatter, [call])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, options: Any) -> BackendWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], options)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Any
    ) -> BackendWork:
        pairs = zip(outputs, inputs, strict=True)
        calls = [(output, [tensor], options.reduceOp) for output, tensor in pairs]
        return self._start(outputs, operations.reduce_scatter, calls)

    def gather(self, outputs: list[Tensors], inputs: Tensors, options: Any) -> BackendWork:
        results = outputs[0] if outputs else []
        return self._start(results, operations.gather, [(results, inputs[0], options.rootRank)])

    def gather_single(self, output: Tensor, tensor: Tensor, options: Any) -> BackendWork:
        return self.gather([[output]], [tensor], options)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any) -> BackendWork:
        call = outputs[0], inputs[0] if inputs else [], options.rootRank
        return self._start(outputs, operations.scatter, [call])

    def alltoall(self, outputs: Tensors, inputs: Tensors, _options: Any) -> BackendWork:
        return self._start(outputs, operations.alltoall, [(outputs, [], inputs, [])])

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, rows_in: list[int], rows_out: list[int], _options: Any
    ) -> BackendWork:
        return self._start([output], operations.alltoall, [([output], rows_in, [tensor], rows_out)])

    def send(self, tensors: Tensors, peer: int, tag: int) -> BackendWork:
        return self._message(tensors, operations.send, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> BackendWork:
        return self._message(tensors, operations.receive, peer, tag)

    def recv_anysource(self, _tensors: Tensors, _tag: int) -> NoReturn:
        raise bad_input('the back end "distinit" cannot receive from any source; pass src')

    def _start(
        self, results: Tensors, operation: Operation, calls: Sequence[tuple[object, ...]]
    ) -> BackendWork:
        return self._collectives.start(
            lambda: [operation(self._group, *call) for call in calls], results
        )

    def _message(self, tensors: Tensors, operation: Operation, peer: int, tag: int) -> BackendWork:
        name = f"tag {tag}"
        return WorkQueue().start(
            lambda: [operation(self._group, tensor, peer, name) for tensor in tensors], tensors
        )


class Backend(Collectives, BackendBase):
    """What PyTorch holds. A background thread can redirect its own calls to a `duplicate`."""

    def __init__(self, group: Group, ranks: list[int], request: Any) -> None:
        BackendBase.__init__(self, group.rank, group.size)
        Collectives.__init__(self, group)
        self._ranks = ranks
        self._of_thread = threading.local()
        self._options = BackendBase.Options(NAME, timeout=request.timeout)
        self._options.global_ranks_in_group = request.global_ranks_in_group
        self._options.group_name = request.group_id

    @property
    def options(self) -> Any:
        return self._options

    def getBackendName(self) -> str:
        return NAME

    def duplicate(self) -> Collectives:
        """Collective. Returns a second group of the same ranks, with its own order of calls."""
        dist, name = _core.context_of(self._group), f"torch/{self._options.group_name}/background"
        return Collectives(_core.subgroup(dist, self._ranks, name))

    def use_on_this_thread(self, duplicate: Collectives) -> None:
        self._of_thread.duplicate = duplicate

    def _start(
        self, results: Tensors, operation: Operation, calls: Sequence[tuple[object, ...]]
    ) -> BackendWork:
        # `_micro_batch.py` checks only the collectives that start in Python.
        if _core.is_in_micro_batch():
            _core.check_collective_in_micro_batch(self._ranks, FROM_CPP, is_in_backward_pass())
        collectives = vars(self._of_thread).get("duplicate", self)
        return Collectives._start(collectives, results, operation, calls)
