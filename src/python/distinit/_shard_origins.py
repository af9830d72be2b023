"""Makes the initial values of a sharded model independent of the number of ranks.

Once a tensor is sharded, the ranks hold no common values that could be compared. If each has cut
its shard from a different tensor, the model is a patchwork that depends on their number. So each
rank notes the whole tensors that it has seen, and the ranks compare these notes. There are two such
moments: when `fully_shard` makes a unit, and when random values are drawn.

PyTorch would draw each shard by itself. Here the whole tensor is drawn, and the rank keeps its
rows. That gives the values of an unsharded model, and needs room for one tensor at a time.

Both hooks use PyTorch's private API, so check them at each new release.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from distinit import _shards, _tensors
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
_SAMPLED_ELEMENTS = 256

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class UnitOrigin:
    """What is known about one of FSDP2's units from the moment when it was made."""

    # The job's ranks over which it is sharded. It is empty for a layout that is not supported.
    ranks: Ranks
    # Counts the units of these ranks, so that all of them have the same number for it.
    number: int
    # For each parameter, a digest of the whole tensor. It is None if that had no values.
    digests: Sequence[str | None]


# The keys are FSDP2's `FSDPParamGroup`s.
units: weakref.WeakKeyDictionary[Any, UnitOrigin] = weakref.WeakKeyDictionary()
unit_counts: Counter[Ranks] = Counter()
_draw_digests: dict[Ranks, str] = {}


def watch_sharding(_dist: Context, group_module: ModuleType) -> None:
    """Wraps the constructor of FSDP2's units, the last place that sees their whole parameters."""

    def construct(
        stock: Callable[..., None], unit: Any, params: list[Tensor], *rest: Any, **options: Any
    ) -> None:
        stock(unit, params, *rest, **options)
        note_unit(unit, params)

    wrap(group_module.FSDPParamGroup, "__init__", construct)


def note_unit(unit: Any, whole_parameters: Sequence[Tensor] = ()) -> UnitOrigin:
    """Returns the unit's origin. The first call for a unit gives it its number."""
    if unit not in units:
        first = unit.fsdp_params[0].sharded_param
        ranks = tuple(_shards.job_ranks_of(first)) if _shards.is_sharded(first) else ()
        units[unit] = UnitOrigin(ranks, unit_counts[ranks], list(map(_digest_of, whole_parameters)))
        unit_counts[ranks] += 1
    return units[unit]


def take_digest_of_draws(ranks: Ranks) -> str:
    """Covers the sharded tensors that were drawn on these ranks since the last call."""
    return _draw_digests.pop(ranks, "")


def draw_whole_tensors(_dist: Context, tensor_package: ModuleType) -> None:
    """Gives `torch.distributed.tensor.DTensor` a handler for each random operator."""
    aten = sys.modules["torch"].ops.aten
    handlers = tensor_package.DTensor._op_dispatcher._custom_op_handlers

    def handle(operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        tensor = arguments[0]
        # A tensor on the meta device has no values to draw.
        if _shards.is_sharded(tensor) and not tensor.is_meta and "out" not in options:
            return _draw(
                operator, arguments, options, needs_values=operator is aten.bernoulli.default
            )
        # Without a handler, PyTorch draws in its own way.
        del handlers[operator]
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
    ranks = tuple(_shards.job_ranks_of(tensor))
    _draw_digests[ranks] = fingerprint([_draw_digests.get(ranks), _digest_of(whole)])
    if not operator._schema.is_mutable:
        return _shards.split_like(tensor, whole)
    shard.copy_(whole[_shards.own_rows(tensor)])
    return tensor


def _digest_of(tensor: Tensor) -> str | None:
    """A sample is enough, since tensors from different seeds differ almost everywhere."""
    if not _tensors.has_plain_values(tensor):
        return None
    flat = tensor.detach().reshape(-1)
    return fingerprint(flat[:: len(flat) // _SAMPLED_ELEMENTS + 1].clone())
