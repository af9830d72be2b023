"""The two ways to deal a step's leaves (micro-batches) to the ranks. Both give the same bits.

For a replicated model, each rank has consecutive leaves. For a sharded one they are dealt in
rounds, as a `ShardedSum` needs them. A rank has the same number of leaves in both ways. `max_ranks`
keeps runs of consecutive leaves on one rank, so it allows only the first way.
"""

import io
import operator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from distinit import _core
from distinit._collectives import alltoall
from distinit._core import Group
from distinit._errors import bad_input
from distinit._sharing import require_group
from distinit.torch._rank import device

# Each group and number of leaves whose most recent sum deals them in rounds.
_in_rounds: set[tuple[Group, int]] = set()

_ALIGNMENT_IN_ELEMENTS = 64


def note_sum(group: Group, leaves: int, *, in_rounds: bool) -> None:
    if in_rounds:
        _in_rounds.add((group, leaves))
    else:
        _in_rounds.discard((group, leaves))


def expects_rounds(group: Group, leaves: int) -> bool:
    """A loader's guess before its first step. A wrong guess costs only the batches' transfer."""
    return (group, leaves) in _in_rounds


def effective_max_ranks(max_ranks: Any, leaves: int) -> int | None:
    """Checks the argument. Returns None if it changes nothing, since each leaf has a rank."""
    if max_ranks is None:
        return None
    if isinstance(max_ranks, bool) or not hasattr(max_ranks, "__index__") or max_ranks < 1:
        raise bad_input(f"max_ranks cannot be {max_ranks!r}; use a whole number from 1 up, or None")
    return operator.index(max_ranks) if max_ranks < leaves else None


def own_leaves(group: Group, leaves: int, max_ranks: int | None, *, in_rounds: bool) -> range:
    require_group(group)
    consecutive = range(*_core.own_micro_batches(group, leaves, max_ranks))
    return range(group.rank, leaves, group.size) if in_rounds else consecutive


def pass_on(
    group: Group, batches: dict[int, Any], leaves: int, *, in_rounds: bool
) -> dict[int, Any]:
    """Collective. Sends each batch to its leaf's rank in that way, and returns this rank's."""
    # The rank of each leaf. Sorting those of the rounds makes each rank's leaves consecutive.
    ranks = [leaf % group.size for leaf in range(leaves)]
    ranks = ranks if in_rounds else sorted(ranks)
    parts: list[dict[int, Any]] = [{} for _ in range(group.size)]
    for leaf, batch in batches.items():
        parts[ranks[leaf]][leaf] = batch
    own, parts[group.rank] = parts[group.rank], {}

    messages = [serialized(part) for part in parts]
    sizes = [len(message) for message in messages]
    name = "the batches of a step"
    incoming = alltoall(group, torch.tensor(sizes, device="cpu"), name=name).tolist()
    joined = torch.tensor([], dtype=torch.uint8, device="cpu")
    if any(sizes):
        joined = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
    for message in alltoall(group, joined, sizes, name=name).split(incoming):
        if len(message):
            own |= deserialized(group, io.BytesIO(message.numpy()))
    return dict(sorted(own.items()))


def serialized(batches: dict[int, Any]) -> bytes:
    if not batches:
        return b""
    torch.save(_without_unused_memory(batches), file := io.BytesIO())
    return file.getvalue()


def _without_unused_memory(batches: dict[int, Any]) -> Any:
    """Copies the memory that the tensors span, since a view would be saved with all of its base.

    The copies keep their strides, alignment and shared memory. Kernels round according to those.
    """
    spans: dict[tuple[int, torch.dtype], tuple[int, int]] = {}
    copies: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def is_plain(tensor: Any) -> bool:
        is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        return is_dense and not (tensor.is_nested or tensor.is_quantized) and tensor.numel() > 0

    for tensor in filter(is_plain, tree_leaves(batches)):
        offset = int(tensor.storage_offset())
        start = offset - offset % _ALIGNMENT_IN_ELEMENTS
        end = offset + 1 + sum((size - 1) * tensor.stride(i) for i, size in enumerate(tensor.shape))
        key = tensor.untyped_storage().data_ptr(), tensor.dtype
        earlier_start, earlier_end = spans.get(key, (start, end))
        spans[key] = min(start, earlier_start), max(end, earlier_end)

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        if not is_plain(tensor):
            return tensor
        key = tensor.untyped_storage().data_ptr(), tensor.dtype
        start, end = spans[key]
        if key not in copies:
            copies[key] = tensor.detach().as_strided([end - start], [1], start).clone()
        view = copies[key].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset() - start
        )
        return view.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy_of, batches)


def deserialized(group: Group, file: io.BytesIO) -> dict[int, Any]:
    """Reads another rank's batches. What was on its GPU goes to this rank's."""
    gpu = device(_core.context_of(group))

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=gpu)

    return dict(torch.load(file, map_location=place, weights_only=False))
