"""Keeps the shards' boundaries out of the sums that a script computes from a sharded model.

A `DTensor` sums each shard and then the ranks' results, which rounds differently on each number of
ranks. PyTorch's clipping is the usual case, and gets distinit's norm instead. Any other such sum is
refused. Both apply only to the meshes of models that distinit trains.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from distinit import _shards, _strict
from distinit._core import Group
from distinit._patching import wrap
from distinit._sharing import errors_shared
from distinit.torch import _clipping

# The group that trains on each mesh.
_groups: dict[Any, Group] = {}


def watch(group: Group, meshes: Iterable[Any]) -> None:
    _groups.update(dict.fromkeys(meshes, group))
    _wrap_pytorch()


@functools.cache
def _wrap_pytorch() -> None:
    utils = torch.nn.utils
    # PyTorch's `clip_grad_norm_` calls these two, however it was imported.
    for name, wrapper in (("get_total_norm", _total_norm), ("clip_grads_with_norm_", _scale_down)):
        wrap(utils.clip_grad, f"_{name}", wrapper)
        setattr(utils, name, getattr(utils.clip_grad, f"_{name}"))
    tensor_package = sys.modules["torch.distributed.tensor"]
    for name in ("_reduce_value", "_reduce_shard_value"):
        wrap(tensor_package.Partial, name, _refuse_rounded_sum)
    for name in ("item", "tolist", "__float__", "__int__"):
        wrap(tensor_package.DTensor, name, _refuse_partial_result)


def _total_norm(
    stock: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *rest: Any,
    **options: Any,
) -> Tensor:
    listed = _listed(tensors)
    sharded = next(filter(_is_watched, listed), None)
    if sharded is None or float(norm_type) != 2:
        return stock(listed, norm_type, error_if_nonfinite, *rest, **options)
    group = _groups[sharded.device_mesh]
    with errors_shared(group):
        norm = _clipping.total_norm(group, listed)
    if error_if_nonfinite:
        stock(norm, norm_type, error_if_nonfinite)
    # Scripts for FSDP2 call `full_tensor()` on the norm.
    replicated: Tensor = type(sharded.data).from_local(norm, sharded.device_mesh)
    return replicated


def _scale_down(
    stock: Callable[..., None],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    *rest: Any,
    **options: Any,
) -> None:
    listed = _listed(parameters)
    if not any(map(_is_watched, listed)):
        stock(listed, max_norm, total_norm, *rest, **options)
        return
    _clipping.require_outside_micro_batch(listed)
    norm = total_norm.full_tensor() if _shards.is_distributed(total_norm) else total_norm
    _clipping.scale_down([item.grad for item in listed if item.grad is not None], max_norm, norm)


def _refuse_rounded_sum(
    stock: Callable[..., Tensor],
    placement: Any,
    tensor: Tensor,
    mesh: Any,
    *rest: Any,
    **options: Any,
) -> Tensor:
    if mesh in _groups and tensor.is_floating_point() and placement.reduce_op not in ("min", "max"):
        _refuse(mesh)
    return stock(placement, tensor, mesh, *rest, **options)


def _refuse_partial_result(stock: Callable[..., Any], tensor: Any) -> Any:
    """These methods would return the result for this rank's shard alone."""
    if tensor.device_mesh in _groups and tensor.placements[0].is_partial():
        _refuse(tensor.device_mesh)
    return stock(tensor)


def _refuse(mesh: Any) -> None:
    _strict.refuse(
        _groups[mesh],
        "a sum, a norm or another reduction of a sharded tensor would depend on the number of"
        " ranks; compute it from the tensor's full_tensor(), or for the 2-norm of the gradients"
        " call distinit.torch.clip_grad_norm_",
    )


def _is_watched(tensor: Tensor) -> bool:
    return _shards.is_sharded(tensor) and tensor.device_mesh in _groups


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
