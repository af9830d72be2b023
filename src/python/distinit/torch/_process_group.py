"""Starts `torch.distributed` with the job's ranks, on a store of its own.

Under torchrun, the agent's store would do too, but it keeps the keys of a failed attempt.
"""

import inspect
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from distinit import _startup
from distinit._collectives import broadcast_object, on_rank_zero
from distinit._core import Context, find_rendezvous, has_launcher, is_loopback
from distinit._errors import bad_input
from distinit._sums import exact_sum
from distinit.torch import _backend
from distinit.torch._rank import device

_LONGEST_TIMEOUT = timedelta(days=20)  # Some back ends count milliseconds in 32 bits.


def init_process_group(dist: Context, backend: str | None = None) -> None:
    """Collective. Starts `torch.distributed` with this job's ranks, on a free port of rank 0.

    The back end "distinit" runs on distinit's collectives. The default is NCCL if each rank has a
    GPU and none may share, else Gloo. Ranks reach rank 0 by its host name, or by its MASTER_ADDR
    if set; a job on one host listens on loopback. Where a host's name resolves to loopback, its
    address and interface are used instead.
    """
    if torch.distributed.is_initialized():
        raise bad_input("torch.distributed is running already; start it once, from distinit")
    _start_with(torch.distributed.init_process_group, dist, backend or _best_backend(dist))


def start_for_adapter(dist: Context) -> None:
    """Collective. Uses distinit's back end where PyTorch allows, since it names a late rank."""
    if not _backend.is_supported():
        return init_process_group(dist)
    _backend.register()
    # Our wrapper would set torchrun's variables, which make the frameworks pick their own devices.
    start = torch.distributed.init_process_group
    return _start_with(getattr(start, "without_distinit", start), dist, _backend.NAME)


def _start_with(start: Callable[..., None], dist: Context, backend: str) -> None:
    start(
        backend,
        store=_make_store(dist),
        rank=dist.rank,
        world_size=dist.size,
        timeout=_limit(dist, "collective_timeout"),
    )


def start_on_backend(start: Callable[..., None], call: inspect.BoundArguments) -> None:
    """Runs a script's own call of PyTorch's `init_process_group`, for the back end "distinit".

    `start` is PyTorch's function. This adds the arguments and the environment variables that
    torchrun would have provided.
    """
    _backend.register()
    given: dict[str, Any] = call.arguments
    if torch.distributed.is_initialized():
        return start(*call.args, **call.kwargs)
    # A process of `torch.multiprocessing.spawn` often has only these arguments to tell its place.
    is_told_its_place = given.get("rank", -1) >= 0 and given.get("world_size", -1) > 1
    if is_told_its_place and (_startup.has_parent() or not has_launcher()):
        os.environ.update(RANK=str(given["rank"]), WORLD_SIZE=str(given["world_size"]))
    dist = _startup.init_for_script(collective_timeout=given.get("timeout"))
    for name, variable, in_mpi in (
        ("rank", "RANK", dist.rank),
        ("world_size", "WORLD_SIZE", dist.size),
    ):
        asked = given.get(name, -1)  # PyTorch's default, which means unset.
        asked = (os.environ.get(variable) or in_mpi) if asked == -1 else asked
        if str(asked) != str(in_mpi):
            raise bad_input(
                f"init_process_group: the {name} is given as {asked}, but is {in_mpi} in MPI; leave"
                f" it to the launcher, or set {variable} before distinit starts"
            )
        given[name] = in_mpi
        os.environ[variable] = str(in_mpi)
    local_rank = dist.gpus[0].ordinal if dist.gpus else dist.local_rank
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(dist.local_size))
    if given.get("store") is None:
        given.update(store=_make_store(dist), init_method=None)
    return start(*call.args, **call.kwargs)


def _make_store(dist: Context) -> "torch.distributed.Store":
    """Collective. Rank 0 serves PyTorch's key-value store on a free port, and all connect."""
    listeners = []
    on_rank_zero(dist, lambda: listeners.append(_listen(dist)), name="init_process_group")

    address, interface, has_usable_name = find_rendezvous(dist)
    host = os.environ.get("MASTER_ADDR", "")
    # On rank 0's host alone, torchrun may have been given that host's loopback address.
    if not host or is_loopback(host):
        host = dist.host if has_usable_name else address
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    if dist.node_count == 1:
        host = address
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    port = listeners[0].getsockname()[1] if listeners else 0
    host, port = broadcast_object(dist, (host, port), name="init_process_group")
    return torch.distributed.TCPStore(
        host,
        port,
        dist.size,
        is_master=dist.rank == 0,
        timeout=_limit(dist, "init_timeout"),
        master_listen_fd=listeners[0].detach() if listeners else None,
    )


def _best_backend(dist: Context) -> str:
    has_gpu = device(dist).type == "cuda" and torch.distributed.is_nccl_available()
    may_share = dist.options["gpu_overflow"] == "share"
    ranks_unfit_for_nccl = exact_sum(dist, may_share or not has_gpu, name="NCCL")
    return "gloo" if ranks_unfit_for_nccl else "nccl"


def _listen(dist: Context) -> socket.socket:
    if dist.node_count == 1:
        return socket.create_server(("127.0.0.1", 0), backlog=dist.size)
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=dist.size
        )
    return socket.create_server(("", 0), backlog=dist.size)


def _limit(dist: Context, option: str) -> timedelta:
    return timedelta(seconds=min(_startup.limit_of(dist, option), _LONGEST_TIMEOUT.total_seconds()))
