"""Sums the gradients of a sharded model, with one `ShardedSum` for each of its units.

After a backward pass through a unit, its gradients are packed into one buffer, in which each rank's
shards lie together. A micro-batch that goes through a unit twice feeds two sums, whose totals are
added in order. Parameters that FSDP2 does not manage are summed like one more unit, and their total
is then gathered.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distinit import _core, _shard_operators, _shard_origins, _shards, _strict, _tensors
from distinit._collectives import allgather, allgather_object
from distinit._core import Group
from distinit._errors import bad_input
from distinit.torch._sharding import reductions, units
from distinit.torch._sharding.buckets import Bucket, RoundSum
from distinit.torch._sharding.exchange import SumKey, exchange_of
from distinit.torch._sharding.sum_stream import SumInput, SumStream
from distinit.torch._sharding.units import Gradients, Unit

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The unit number of the parameters that every rank holds whole.
_REPLICATED = -1
_DIGEST_BYTES = 32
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
        self._buckets: dict[int, Bucket] = {}
        self._sums: dict[SumKey, RoundSum] = {}
        # The ids of the parameters that one of this rank's micro-batches has given a gradient.
        self._used: set[int] = set()
        self._open_round: int | None = None
        # The round's packed gradients that wait for other ranks.
        self._offers: dict[SumKey, SumInput] = {}
        self._backward_passes: Counter[int] = Counter()
        # While this is set, it is shown each whole gradient, with its parameter's name.
        self.observer: Callable[[str, Tensor], None] | None = None
        # A spot check's repeat turns this off.
        self.sums_gradients = True

        self._read_module()
        _core.require_same_value(
            group,
            units.describe_wrapping(module),
            "fully_shard",
            "the ranks have wrapped their modules differently; make the same calls on all",
        )
        self._require_common_origin()
        sharded = filter(_shards.is_sharded, self._names)
        reductions.watch(group, (tensor.device_mesh for tensor in sharded))
        device = self._units[0].device if self._units else _HOST
        self._device = device if device.type == "cuda" and _core.can_use_gpu(group) else _HOST
        self._stream = SumStream(self._device)

    def begin_step(self) -> None:
        self.abandon()
        self._read_module()
        if _shard_operators.lost_writes:
            shape, _shard_operators.lost_writes[:] = _shard_operators.lost_writes[0], []
            _strict.refuse(
                self._group,
                f"a slice of the rows of a sharded tensor of shape {shape} was changed in place,"
                " but on several ranks such a slice is a copy; assign to it, as in weight[2:5] = 0",
            )
        for parameter in self._names:
            parameter.grad = None
        self._no_offer = self._stream.input_of(None)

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

    def report(self) -> bytes:
        """What the other ranks need for `finish`. It has the same length on all ranks."""
        draws = self._take_digest_of_draws().encode().ljust(_DIGEST_BYTES)
        return draws + bytes(id(parameter) in self._used for parameter in self._trained())

    def finish(self, reports: Sequence[bytes]) -> None:
        """Sets the gradients. `reports` has every rank's `report()`."""
        self._require_same_draws({report[:_DIGEST_BYTES] for report in reports})
        is_used = map(any, zip(*{report[_DIGEST_BYTES:] for report in reports}, strict=True))
        wanted = {
            id(parameter)
            for parameter, used in zip(self._trained(), is_used, strict=True)
            if used or self._unused_get_zeros
        }
        for number, bucket in self._buckets.items():
            if not any(id(parameter) in wanted for parameter in bucket.parameters):
                continue
            keys = sorted(key for key in self._sums if key.unit == number)
            with self._stream.summing(self._no_offer):
                totals = [self._sums.pop(key).finish(self.rounds) for key in keys]
            self._stream.join()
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
        self._stream.join()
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
        for parameter, name in self._names.items():
            if _shards.is_sharded(parameter) and parameter._post_accumulate_grad_hooks:
                raise bad_input(
                    f"the sharded parameter {name!r} has a hook for its accumulated gradient, which"
                    " exists only after the last micro-batch; do that work after the loop"
                )
        self._buckets = {
            number: self._bucket_of(number, parameters) for number, parameters in by_unit.items()
        }

    def _bucket_of(self, number: int, parameters: list[Tensor]) -> Bucket:
        trained = [tensor for tensor in parameters if tensor.requires_grad]
        earlier = self._buckets.get(number)
        return earlier if earlier and earlier.fits(trained) else Bucket(trained, self._group)

    def _require_common_origin(self) -> None:
        """Refuses shards that the ranks have cut from different tensors."""
        own = {
            self._names.get(parameter, ""): digest
            for unit in self._units
            for parameter, digest in zip(unit.parameters, unit.origin.digests, strict=False)
        }
        message = own, self._take_digest_of_draws()
        of_ranks = allgather_object(self._group, message, name="the origins of the shards")
        for name in of_ranks[0][0]:
            digests = {origins.get(name) for origins, _ in of_ranks}
            # If some rank had no values, the script is about to load them.
            if len(digests) > 1 and None not in digests:
                _strict.refuse(
                    self._group,
                    f"the ranks have cut their shards of {name!r} from different values, so the"
                    " model would depend on their number. Seed all ranks alike before you make it,"
                    ' as seed_derivation="shared" does, or call broadcast_parameters before'
                    " fully_shard. If you load it afterwards, make it on the meta device",
                    topic="origins of shards",
                    on_all_ranks=True,
                )
        self._require_same_draws({draws for _, draws in of_ranks})

    def _take_digest_of_draws(self) -> str:
        return _shard_origins.take_digest_of_draws(tuple(_core.job_ranks_of(self._group)))

    def _require_same_draws(self, digests: set[str] | set[bytes]) -> None:
        if len(digests) > 1:
            _strict.refuse(
                self._group,
                "the ranks have drawn different random values for a sharded tensor, so the model"
                " would depend on their number. Draw between steps, and seed all ranks alike, as"
                ' seed_derivation="shared" does',
                on_all_ranks=True,
            )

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
        if self.observer is not None:
            for parameter in bucket.parameters:
                if id(parameter) in gradients:
                    self.observer(self._names[parameter], gradients[id(parameter)])
        if not self.sums_gradients:
            return
        self._used.update(gradients)
        # Gradients travel in the type that they were computed in. Their owner widens them.
        dtype = functools.reduce(torch.promote_types, {item.dtype for item in gradients.values()})
        sum_key = SumKey(number, self._backward_passes[number], _SUMMABLE.index(dtype))
        self._backward_passes[number] += 1
        self._offers[sum_key] = self._stream.input_of(bucket.pack(gradients, dtype, self._device))
        self._exchange.offer(sum_key)

    def _add_round(self, key: SumKey) -> None:
        assert self._open_round is not None
        offer = self._offers.pop(key, self._no_offer)
        with self._stream.summing(offer):
            if key not in self._sums:
                name = f"{self._name}, unit {key.unit}"
                size, dtype = self._buckets[key.unit].shard_size, _SUMMABLE[key.dtype]
                self._sums[key] = RoundSum(
                    self._group, self._leaves, size, dtype, self._device, name
                )
            self._sums[key].add(self._open_round, offer.packed)
