"""Makes the initial values of a sharded model independent of the number of ranks.

Once a tensor is sharded, the ranks hold no common values that could be compared. If each has cut
its shard from a different tensor, the model is a patchwork that depends on their number. So each
rank notes which whole tensor its shard has come from, and the ranks compare these notes before they
train. A shard has two possible origins: `fully_shard` has cut it, or it was drawn at random.

PyTorch would draw each shard by itself. Here the whole tensor is drawn, and the rank keeps its
rows. That gives the values of an unsharded model, and needs room for one tensor at a time.
"""

import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from distinit import _shards, _strict, _tensors
from distinit._audit import fingerprint
from distinit._collectives import allgather_object
from distinit._core import Context, Group
from distinit._patching import wrap
from distinit._tensors import Tensor

_DRAWS = (
    "bernoulli_",
    "cauchy_",
    "exponential_",
    "geometric_",
    "log_normal_",
    "normal_",
    "random_",
    "uniform_",
)
_SAMPLED_ELEMENTS = 256

# By the storage of a shard: a digest of the whole tensor, and one of the shard at that time.
_origins: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


def draw_whole_tensors(_dist: Context, tensor_package: ModuleType) -> None:
    """Changes the random methods of `torch.distributed.tensor.DTensor`, which `nn.init` calls."""
    for name in _DRAWS:
        wrap(tensor_package.DTensor, name, _draw)


def watch_sharding(_dist: Context, parameter_module: ModuleType) -> None:
    """Wraps the constructor of FSDP2's `FSDPParam`, the last place that sees a whole parameter."""

    def construct(stock: Callable[..., None], own: Any, *arguments: Any, **options: Any) -> None:
        stock(own, *arguments, **options)
        whole = arguments[0] if arguments else options["param"]
        if _shards.is_sharded(own.sharded_param) and _tensors.has_plain_values(whole):
            _note(own.sharded_param, whole)

    wrap(parameter_module.FSDPParam, "__init__", construct)


def require_common_origin(group: Group, sharded: Mapping[str, Tensor]) -> None:
    """Collective. Refuses shards of different tensors, unless they have been overwritten since."""
    own = {}
    for name, tensor in sharded.items():
        shard = _shards.shard_of(tensor)
        origin = _origins.get(shard.untyped_storage())
        if origin is not None and origin[1] == _digest_of(shard):
            own[name] = origin[0]
    of_ranks = allgather_object(group, own, name="the origins of the shards")
    for name in sharded:
        digests = {origins.get(name) for origins in of_ranks}
        if len(digests) > 1 and None not in digests:
            _strict.refuse(
                group,
                f"the ranks have taken their shards of {name!r} from different values, so the model"
                " would depend on their number. Seed all ranks alike before you make the model, as"
                ' seed_derivation="shared" does, or call broadcast_parameters before fully_shard',
                topic="origins of shards",
                on_all_ranks=True,
            )


def _draw(stock: Callable[..., Tensor], tensor: Tensor, *arguments: Any, **options: Any) -> Tensor:
    torch = sys.modules["torch"]
    is_in_a_graph = tensor.requires_grad and torch.is_grad_enabled()
    if not _shards.is_sharded(tensor) or tensor.is_meta or is_in_a_graph:
        return stock(tensor, *arguments, **options)
    shard = _shards.shard_of(tensor)
    whole = stock(shard.new_empty(tensor.shape), *map(_shards.whole, arguments), **options)
    with torch.no_grad():
        shard.copy_(whole[_shards.own_rows(tensor)])
    _note(tensor, whole)
    return tensor


def _note(sharded: Tensor, whole: Tensor) -> None:
    shard = _shards.shard_of(sharded)
    _origins[shard.untyped_storage()] = _digest_of(whole), _digest_of(shard)


def _digest_of(tensor: Tensor) -> str:
    """A sample is enough, since tensors from different seeds differ almost everywhere."""
    flat = tensor.detach().reshape(-1)
    return fingerprint(flat[:: len(flat) // _SAMPLED_ELEMENTS + 1])
