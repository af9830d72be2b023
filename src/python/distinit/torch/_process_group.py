"""`torch.distributed` without torchrun."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed

from distinit._collectives import broadcast_object, on_rank_zero
from distinit._core import Context, find_rendezvous
from distinit._errors import bad_input
from distinit._sums import exact_sum
from distinit.torch._rank import device

_NO_LIMIT = timedelta(days=20)  # Some back ends count milliseconds in 32 bits.


def init_process_group(dist: Context, backend: str | None = None) -> None:
    """Collective. Starts `torch.distributed` with this job's ranks, on a free port of rank 0.

    The default back end is NCCL if each rank has a GPU and none may share, else Gloo. Ranks reach
    rank 0 by its host name, or by its MASTER_ADDR if set; a job on one host listens on loopback.
    Where a host's name resolves to loopback, its address and interface are used instead.
    """
    if torch.distributed.is_initialized():
        raise bad_input("torch.distributed is running already; start it once, from distinit")
    backend = backend or _best_backend(dist)
    listeners = []
    on_rank_zero(dist, lambda: listeners.append(_listen(dist)), name="init_process_group")

    address, interface, has_usable_name = find_rendezvous(dist)
    host = os.environ.get("MASTER_ADDR") or (dist.host if has_usable_name else address)
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    if dist.node_count == 1:
        host = address
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    port = listeners[0].getsockname()[1] if listeners else 0
    host, port = broadcast_object(dist, (host, port), name="init_process_group")
    store = torch.distributed.TCPStore(
        host,
        port,
        dist.size,
        is_master=dist.rank == 0,
        timeout=_limit(dist, "init_timeout"),
        master_listen_fd=listeners[0].detach() if listeners else None,
    )
    torch.distributed.init_process_group(
        backend,
        store=store,
        rank=dist.rank,
        world_size=dist.size,
        timeout=_limit(dist, "collective_timeout"),
    )


def _best_backend(dist: Context) -> str:
    has_gpu = device(dist).type == "cuda" and torch.distributed.is_nccl_available()
    may_share = dist.options["gpu_overflow"] == "share"
    return "gloo" if exact_sum(dist, may_share or not has_gpu, name="NCCL") else "nccl"


def _listen(dist: Context) -> socket.socket:
    if dist.node_count == 1:
        return socket.create_server(("127.0.0.1", 0), backlog=dist.size)
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=dist.size
        )
    return socket.create_server(("", 0), backlog=dist.size)


def _limit(dist: Context, option: str) -> timedelta:
    seconds = float(dist.options[option].removesuffix("s"))
    return timedelta(seconds=min(seconds, _NO_LIMIT.total_seconds())) or _NO_LIMIT
