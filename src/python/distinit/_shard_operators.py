"""Corrects the operators of `DTensor` that would initialize a model differently on each layout.

PyTorch draws each shard's random values by itself. Here the whole tensor is drawn, and the rank
keeps its rows. That gives the values of an unsharded model, and needs room for one tensor.

Indexing by rows makes PyTorch gather a copy, except on one rank. A write to that copy is lost, as
when an embedding zeroes its padding row. Here it reaches the shard, or is noted for a refusal.

This uses PyTorch's private API, so check it at each new release.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from distinit import _shard_origins, _shards, _tensors
from distinit._audit import fingerprint
from distinit._core import Context
from distinit._patching import wrap
from distinit._tensors import Tensor

# PyTorch's random operators that need only the form of their first argument, and not its values.
_DRAWS = (
    "bernoulli_",
    "cauchy_",
    "exponential_",
    "geometric_",
    "log_normal_",
    "normal_",
    "rand_like",
    "randint_like",
    "randn_like",
    "random_",
    "uniform_",
)

# The shapes of the tensors of which a gathered slice was written to.
lost_writes: list[list[int]] = []


def correct(_dist: Context, tensor_package: ModuleType) -> None:
    """`tensor_package` is `torch.distributed.tensor`."""
    _draw_whole_tensors(tensor_package.DTensor._op_dispatcher._custom_op_handlers)
    wrap(tensor_package.DTensor, "__getitem__", _get_rows)
    wrap(tensor_package.DTensor, "__setitem__", _set_rows)


def _has_own_shard(tensor: Any) -> bool:
    """False for another layout, on a rank outside the mesh, and for a tensor without values."""
    if not _shards.is_sharded(tensor) or tensor.device_mesh.get_coordinate() is None:
        return False
    return _tensors.has_plain_values(_shards.shard_of(tensor))


def _draw_whole_tensors(handlers: dict[Any, Any]) -> None:
    aten = sys.modules["torch"].ops.aten

    def handle(operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        if _has_own_shard(arguments[0]) and "out" not in options:
            needs_values = operator is aten.bernoulli.default
            return _draw(operator, arguments, options, needs_values=needs_values)
        # Without a handler, PyTorch draws in its own way.
        handlers.pop(operator, None)
        try:
            return operator(*arguments, **options)
        finally:
            handlers[operator] = handle

    packets = [getattr(aten, name) for name in _DRAWS]
    operators = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    for operator in (*operators, aten.bernoulli.default):
        handlers.setdefault(operator, handle)


def _draw(
    operator: Any, arguments: Sequence[Any], options: dict[str, Any], *, needs_values: bool
) -> Tensor:
    tensor, *rest = arguments
    shard = _shards.shard_of(tensor)
    given = _shards.whole(tensor) if needs_values else shard.new_empty(tensor.shape)
    whole = operator(given, *map(_shards.whole, rest), **options)
    _shard_origins.note_draw(tensor, whole)
    if not operator._schema.is_mutable:
        return _shards.split_like(tensor, whole)
    shard.copy_(whole[_shards.own_rows(tensor)])
    return tensor


def _get_rows(stock: Callable[..., Tensor], tensor: Tensor, index: Any) -> Tensor:
    result = stock(tensor, index)
    if not _selects_rows(tensor, index) or _shards.is_sharded(result):
        return result
    rows, *rest = index if isinstance(index, tuple) else (index,)
    if isinstance(rows, int):
        # The row's owner gets a view of its shard, so that a write reaches it.
        own, row = _shards.own_rows(tensor), rows % len(tensor)
        if own.start <= row < own.stop:
            result._local_tensor = _shards.shard_of(tensor)[(row - own.start, *rest)]
        return result

    copy = result.to_local()
    before, shape = fingerprint(copy), list(tensor.shape)

    def note_write() -> None:
        if fingerprint(copy) != before:
            lost_writes.append(shape)

    result._distinit_check = weakref.finalize(result, note_write)
    result._distinit_check.atexit = False
    return result


def _set_rows(stock: Callable[..., None], tensor: Tensor, index: Any, value: Any) -> None:
    if not _selects_rows(tensor, index):
        stock(tensor, index, value)
        return
    # `tensor[rows] += 1` writes to the copy first, and then stores it.
    if check := getattr(value, "_distinit_check", None):
        check.detach()
    whole = _shards.whole(tensor)
    whole[index] = value.full_tensor() if _shards.is_distributed(value) else value
    tensor.copy_(_shards.split_like(tensor, whole))


def _selects_rows(tensor: Tensor, index: Any) -> bool:
    """Whether `index` has only numbers and slices, and picks some rows outside a graph."""
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or any(type(part) not in (int, slice) for part in parts):
        return False
    is_in_graph = tensor.requires_grad and sys.modules["torch"].is_grad_enabled()
    if parts[0] == slice(None) or is_in_graph or not _has_own_shard(tensor):
        return False
    return bool(tensor.device_mesh.size() > 1)
