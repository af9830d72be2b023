"""The buffers of a sharded model's gradient sums."""

import torch
from torch import Tensor

from distinit import _arrays, _core, _shards
from distinit._core import Group
from distinit.torch._sharding.units import Gradients


class Bucket:
    """Says where a unit's trained parameters lie in the buffer of a sum.

    The buffer has one row for each rank, and one block of columns for each parameter. A short shard
    is padded with zeros.
    """

    def __init__(self, parameters: list[Tensor], group: Group) -> None:
        self.parameters = parameters
        self._ranks = group.size
        self._widths = [
            _shards.rows_of_a_shard(parameter) * _shards.row_size(parameter)
            if _shards.is_sharded(parameter)
            else -(-parameter.numel() // group.size)
            for parameter in parameters
        ]
        self.shard_size = sum(self._widths)
        self._contents = _contents_of(parameters)

    def fits(self, parameters: list[Tensor]) -> bool:
        return _contents_of(parameters) == self._contents

    @torch.no_grad()
    def pack(self, gradients: Gradients, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Empties `gradients`, so that each is freed as soon as it has been copied."""
        packed = torch.empty(self._ranks, self.shard_size, dtype=dtype, device=device)
        for parameter, block in zip(self.parameters, packed.split(self._widths, 1), strict=True):
            gradient, width = gradients.pop(id(parameter), None), block.shape[1]
            if gradient is None or width == 0:
                block.zero_()
                continue
            flat = gradient.to_dense().reshape(-1)
            full_rows, rest = divmod(len(flat), width)
            block[:full_rows] = flat[: full_rows * width].view(full_rows, width)
            if full_rows < self._ranks:
                block[full_rows:] = 0
                block[full_rows, :rest] = flat[full_rows * width :]
        return packed

    def set_gradients(self, total: Tensor, wanted: set[int]) -> None:
        """`total` is this rank's row of the sum, or all rows for replicated parameters."""
        for parameter, block in zip(self.parameters, total.split(self._widths, -1), strict=True):
            if id(parameter) not in wanted:
                continue
            if _shards.is_sharded(parameter):
                shard = _shards.shard_of(parameter)
                values = block[: shard.numel()].view(shard.shape).to(shard)
                parameter.grad = _shards.with_shard(parameter, values)
            else:
                values = block.reshape(-1)[: parameter.numel()].view(parameter.shape)
                parameter.grad = torch.empty_like(parameter).copy_(values)


def _contents_of(parameters: list[Tensor]) -> list[tuple[int, torch.Size]]:
    return [(id(parameter), parameter.shape) for parameter in parameters]


class RoundSum:
    """One `ShardedSum`, and the tensor that becomes this rank's shard of its total.

    On a GPU, make and use it on one stream, in whose order the total becomes ready.
    """

    def __init__(
        self,
        group: Group,
        leaves: int,
        shard_size: int,
        dtype: torch.dtype,
        device: torch.device,
        name: str,
    ) -> None:
        def allocate(size_bytes: int) -> Tensor:
            return torch.empty(size_bytes, dtype=torch.uint8, device=device)

        # On a GPU the memory comes from PyTorch, whose cache may have reserved all of it.
        allocator = allocate if device.type == "cuda" else None
        type_name = str(dtype).removeprefix("torch.")
        self._sum = _core.ShardedSum(
            group, leaves, shard_size * group.size, type_name, allocator, name
        )
        wide = torch.promote_types(dtype, torch.float32)
        self._total = torch.empty(shard_size, dtype=wide, device=device)
        self._next_round = 0

    def add(self, index: int, packed: Tensor | None) -> None:
        """Collective. Rounds in which no rank had these gradients count as zeros."""
        stream = _arrays.stream_of(self._total) if self._total.is_cuda else None
        for earlier in range(self._next_round, index):
            self._sum.add_round(earlier, None, self._total, stream)
        self._sum.add_round(index, packed, self._total, stream)
        self._next_round = index + 1

    def finish(self, rounds: int) -> Tensor:
        if self._next_round < rounds:
            self.add(rounds - 1, None)
        return self._total
