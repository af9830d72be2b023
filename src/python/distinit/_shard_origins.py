"""Notes where the values of a sharded model have come from, so that the ranks can compare them.

Once a tensor is sharded, the ranks hold no common values. If each has cut its shard from a
different tensor, the model is a patchwork that depends on their number. So each rank notes the
whole tensors that it has seen: when `fully_shard` makes a unit, and when random values are drawn.
"""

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

_SAMPLED_ELEMENTS = 256

# The job's ranks over which something is sharded.
Ranks = tuple[int, ...]


@dataclass(frozen=True)
class UnitOrigin:
    """What is known about one of FSDP2's units from the moment when it was made."""

    # Counts the units that are sharded over the same ranks, so that all have one number for it.
    number: int
    # For each parameter, a digest of the whole tensor. It is None if that had no values.
    digests: Sequence[str | None]


# The keys are FSDP2's `FSDPParamGroup`s.
origins: weakref.WeakKeyDictionary[Any, UnitOrigin] = weakref.WeakKeyDictionary()
unit_counts: Counter[Ranks] = Counter()
_draw_digests: dict[Ranks, str] = {}


def watch_sharding(_dist: Context, group_module: ModuleType) -> None:
    """Wraps the private constructor of FSDP2's units, the last to see their whole parameters."""

    def construct(
        stock: Callable[..., None], own: Any, params: list[Tensor], *rest: Any, **options: Any
    ) -> None:
        stock(own, params, *rest, **options)
        note_unit(own, params)

    wrap(group_module.FSDPParamGroup, "__init__", construct)


def note_unit(fsdp_group: Any, whole_parameters: Sequence[Tensor] = ()) -> UnitOrigin:
    """Returns the unit's origin. The first call for a unit gives it its number."""
    if fsdp_group not in origins:
        first = fsdp_group.fsdp_params[0].sharded_param
        ranks = tuple(_shards.job_ranks_of(first)) if _shards.is_sharded(first) else ()
        origins[fsdp_group] = UnitOrigin(unit_counts[ranks], [*map(_digest_of, whole_parameters)])
        unit_counts[ranks] += 1
    return origins[fsdp_group]


def note_draw(sharded: Tensor, whole: Tensor) -> None:
    ranks = tuple(_shards.job_ranks_of(sharded))
    _draw_digests[ranks] = fingerprint([_draw_digests.get(ranks), _digest_of(whole)])


def take_digest_of_draws(ranks: Ranks) -> str:
    """Covers the sharded tensors that were drawn on these ranks since the last call."""
    return _draw_digests.pop(ranks, "")


def _digest_of(tensor: Tensor) -> str | None:
    """A sample is enough, since tensors from different seeds differ almost everywhere."""
    if not _tensors.has_plain_values(tensor):
        return None
    flat = tensor.detach().reshape(-1)
    return fingerprint(flat[:: len(flat) // _SAMPLED_ELEMENTS + 1].clone())
