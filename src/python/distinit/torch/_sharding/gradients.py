"""Sums the gradients of a sharded model, with one `ShardedSum` for each of its units.

After a backward pass through a unit, its gradients are packed into one buffer, in which each rank's
shards lie together. A micro-batch that goes through a unit twice feeds two sums, whose totals are
added in order. Parameters that FSDP2 does not manage are summed like one more unit, and their total
is then gathered.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distinit import _arrays, _core, _shard_origins, _shards, _tensors
from distinit._collectives import allgather
from distinit._core import Group
from distinit._errors import bad_input
from distinit.torch._sharding import reductions, units
from distinit.torch._sharding.exchange import SumKey, exchange_of
from distinit.torch._sharding.units import Gradients, Unit

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The unit number of the parameters that every rank holds whole.
_REPLICATED = -1
_HOST = torch.device("cpu")


class ShardedGradients:
    """The gradient sum of one sharded module. All methods but `abandon` are collective.

    A step calls `begin_step`, then `begin_round` and `end_round` around each micro-batch, and then
    `finish`. A rank without a micro-batch calls those two as well.
    """

    def __init__(
        self, group: Group, module: torch.nn.Module, leaves: int, name: str, unused_get_zeros: bool
    ) -> None:
        self.rounds = -(-leaves // group.size)
        self._group = group
        self._module = module
        self._leaves = leaves
        self._name = name
        self._unused_get_zeros = unused_get_zeros
        self._exchange = exchange_of(group)
        self._buckets: dict[int, _Bucket] = {}
        self._sums: dict[SumKey, _Sum] = {}
        # The ids of the parameters that one of this rank's micro-batches has given a gradient.
        self._used: set[int] = set()
        self._open_round: int | None = None
        # The round's packed gradients that wait for other ranks, each with its CUDA stream.
        self._offers: dict[SumKey, tuple[Tensor, _AsCaller]] = {}
        self._backward_passes: Counter[int] = Counter()

        self._read_module()
        _core.require_same_value(
            group,
            units.describe_wrapping(module),
            "fully_shard",
            "the ranks have wrapped their modules differently; make the same calls on all",
        )
        named = module.named_parameters()
        sharded = {name: tensor for name, tensor in named if _shards.is_sharded(tensor)}
        _shard_origins.require_common_origin(group, sharded)
        reductions.watch(group, (tensor.device_mesh for tensor in sharded.values()))
        device = self._units[0].device if self._units else _HOST
        self._device = device if device.type == "cuda" and _core.can_use_gpu(group) else _HOST

    def begin_step(self) -> None:
        self.abandon()
        self._read_module()
        for parameter in self._names:
            parameter.grad = None
        self._as_step = _arrays.as_this_caller([torch.empty(0, device=self._device)])

    def begin_round(self, index: int) -> None:
        self._open_round = index
        self._backward_passes.clear()
        self._exchange.add_round = self._add_round
        for unit in self._units:
            unit.receiver = functools.partial(self._offer, unit.number)

    def end_round(self) -> None:
        replicated = {}
        for parameter, name in self._names.items():
            if parameter.grad is not None and _shards.is_sharded(parameter):
                raise bad_input(
                    f"the sharded parameter {name!r} got a gradient that did not come through its"
                    " unit's forward pass; use it only there, or change its gradient after the loop"
                    " over micro-batches"
                )
            if parameter.grad is not None:
                replicated[id(parameter)], parameter.grad = parameter.grad, None
        # Autograd may have added to a gradient after FSDP2 had finished its unit.
        leftovers = [(unit.number, unit.take_gradients()) for unit in self._units]
        for number, gradients in [*leftovers, (_REPLICATED, replicated)]:
            if gradients:
                self._offer(number, gradients)
        self._exchange.finish_round()
        self._close_round()

    def usage(self) -> bytes:
        """For each trained parameter, whether this rank has given it a gradient."""
        return bytes(id(parameter) in self._used for parameter in self._trained())

    def finish(self, usages: Sequence[bytes]) -> None:
        """Sets the gradients. `usages` has every rank's `usage()`."""
        is_used = map(any, zip(*set(usages), strict=True))
        wanted = {
            id(parameter)
            for parameter, used in zip(self._trained(), is_used, strict=True)
            if used or self._unused_get_zeros
        }
        for number, bucket in self._buckets.items():
            if not any(id(parameter) in wanted for parameter in bucket.parameters):
                continue
            keys = sorted(key for key in self._sums if key.unit == number)
            totals = [self._sums.pop(key).finish(self.rounds) for key in keys]
            zeros = [] if totals else [torch.zeros(bucket.shard_size, device=self._device)]
            total = functools.reduce(torch.add, totals or zeros)
            if number == _REPLICATED:
                total = allgather(self._group, total[None], name=self._name)
            bucket.set_gradients(total, wanted)
        self.abandon()

    def abandon(self) -> None:
        if self._open_round is not None:
            self._close_round()
            units.forget_pass(self._module)
        self._sums.clear()
        self._used.clear()

    def _read_module(self) -> None:
        self._units: list[Unit] = self._exchange.attach(self._module)
        for unit in self._units:
            unit.reshard()
        self._names = {parameter: name for name, parameter in self._module.named_parameters()}
        by_unit = {unit.number: unit.parameters for unit in self._units}
        managed = {id(parameter) for parameters in by_unit.values() for parameter in parameters}
        by_unit[_REPLICATED] = [tensor for tensor in self._names if id(tensor) not in managed]
        for parameter in by_unit[_REPLICATED]:
            if parameter.requires_grad:
                _tensors.require_values(parameter, f"parameter {self._names[parameter]!r}")
        self._buckets = {
            number: _Bucket([tensor for tensor in parameters if tensor.requires_grad], self._group)
            for number, parameters in by_unit.items()
        }

    def _trained(self) -> list[Tensor]:
        return [tensor for bucket in self._buckets.values() for tensor in bucket.parameters]

    def _close_round(self) -> None:
        self._open_round = None
        self._offers.clear()
        self._exchange.forget_round()
        for unit in self._units:
            unit.receiver = None

    def _offer(self, number: int, gradients: Gradients) -> None:
        bucket = self._buckets[number]
        for key in gradients.keys() - set(map(id, bucket.parameters)):
            name = next(name for tensor, name in self._names.items() if id(tensor) == key)
            raise bad_input(
                f"parameter {name!r} got a gradient, but was frozen when the step began; unfreeze"
                " it before the loop over micro-batches"
            )
        self._used.update(gradients)
        # Gradients travel in the type that they were computed in. Their owner widens them.
        dtype = functools.reduce(torch.promote_types, {item.dtype for item in gradients.values()})
        sum_key = SumKey(number, self._backward_passes[number], _SUMMABLE.index(dtype))
        self._backward_passes[number] += 1
        self._hold(sum_key, bucket.pack(gradients, dtype, self._device))
        self._exchange.offer(sum_key)

    def _hold(self, key: SumKey, packed: Tensor) -> None:
        self._offers[key] = packed, _arrays.as_this_caller([packed])

    def _add_round(self, key: SumKey) -> None:
        assert self._open_round is not None
        packed, as_caller = self._offers.pop(key, (None, self._as_step))
        with as_caller():
            if key not in self._sums:
                name = f"{self._name}, unit {key.unit}"
                size, dtype = self._buckets[key.unit].shard_size, _SUMMABLE[key.dtype]
                self._sums[key] = _Sum(self._group, self._leaves, size, dtype, self._device, name)
            self._sums[key].add(self._open_round, packed)


_AsCaller = Callable[[], contextlib.AbstractContextManager[None]]


class _Bucket:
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


class _Sum:
    """One `ShardedSum`, and the tensor that becomes this rank's shard of its total."""

    def __init__(
        self,
        group: Group,
        leaves: int,
        shard_size: int,
        dtype: torch.dtype,
        device: torch.device,
        name: str,
    ) -> None:
        type_name, on_gpus = str(dtype).removeprefix("torch."), device.type == "cuda"
        self._sum = _core.ShardedSum(
            group, leaves, shard_size * group.size, type_name, on_gpus, name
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
