"""Tensors that are sharded by rows over some ranks, as FSDP2's parameters are.

Such a tensor is a `DTensor` on a mesh of one dimension. With N ranks, each shard has ceil(rows / N)
rows, so the last shards may be short or empty. This file never imports PyTorch.
"""

import functools
import math
import sys
from typing import Any

from distinit import _core
from distinit._collectives import allgather
from distinit._core import Context, Group
from distinit._errors import bad_input
from distinit._tensors import Tensor

# The job, once it has started.
_dist: Context | None = None


def use_job(dist: Context) -> None:
    global _dist
    _dist = dist


def is_distributed(value: object) -> bool:
    """Whether it is a `DTensor` of any layout."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_sharded(value: Any) -> bool:
    if not is_distributed(value):
        return False
    return bool(tuple(value.placements) == _by_rows())


@functools.cache
def _by_rows() -> tuple[Any]:
    return (sys.modules["torch.distributed.tensor"].Shard(0),)


def shard_of(tensor: Tensor) -> Tensor:
    """This rank's rows, as a plain tensor that shares their memory."""
    return tensor._local_tensor


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a sharded tensor. It returns any other tensor as it is."""
    return shard_of(tensor) if is_sharded(tensor) else tensor


def rows_of_a_shard(tensor: Tensor) -> int:
    """The rows of a shard that is not short."""
    return int(-(-tensor.shape[0] // tensor.device_mesh.size()))


def own_rows(tensor: Tensor) -> slice:
    count, rank = rows_of_a_shard(tensor), tensor.device_mesh.get_local_rank()
    return slice(min(rank * count, len(tensor)), min((rank + 1) * count, len(tensor)))


def row_size(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:])


def with_shard(like: Tensor, shard: Tensor) -> Tensor:
    """A tensor with the shape and the layout of `like`, whose shard on this rank is `shard`."""
    torch, dtensor = sys.modules["torch"], sys.modules["torch.distributed.tensor"].DTensor
    if shard.dtype == like.dtype and not shard.requires_grad:
        # This is many times quicker than `from_local`, and is how FSDP2 makes its own gradients.
        return dtensor(shard, like._spec, requires_grad=False)
    with torch.no_grad():
        tensor = dtensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
    # A mesh of GPUs may have its shards in host memory.
    return tensor if tensor.device == shard.device else tensor.to(shard.device)


def split_like(like: Tensor, whole: Tensor) -> Tensor:
    """Shards a tensor that every rank holds. Does not communicate."""
    return with_shard(like, whole[own_rows(like)].to(like.device, copy=True))


def whole(tensor: Tensor) -> Tensor:
    """Collective for a sharded tensor, which it gathers. It returns any other tensor as it is."""
    if not is_sharded(tensor):
        return tensor
    name = "reading a sharded tensor, which all ranks must do together"
    return allgather(group_of(tensor), shard_of(tensor), name=name)


def job_ranks_of(tensor: Tensor) -> list[int]:
    ranks: list[int] = tensor.device_mesh.mesh.tolist()
    return ranks


def group_of(tensor: Tensor) -> Group:
    """The ranks that hold the shards. Its first call for a part of the job is collective."""
    if _dist is None:
        raise bad_input("a sharded tensor is read together with other ranks; call init() first")
    return _group_with(_dist, tuple(job_ranks_of(tensor)))


@functools.cache
def _group_with(dist: Context, ranks: tuple[int, ...]) -> Group:
    is_whole_job = ranks == tuple(range(dist.size))
    return dist if is_whole_job else _core.subgroup(dist, list(ranks), "shards")
