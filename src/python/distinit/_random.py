"""Random streams and the sampler, with the values of their C++ namesakes. Nothing communicates."""

import array
import operator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from distinit import _arrays, _core, _shards
from distinit._arrays import Array
from distinit._core import Context
from distinit._errors import bad_input

_Out = TypeVar("_Out")
_Value = TypeVar("_Value")


class _Distribution(Generic[_Value]):
    _type_code: ClassVar[str] = "d"

    def _fill(self, stream: _core.RandomStream, out: Array) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Uniform(_Distribution[float]):
    """float32 or float64, from `low` up to but not including `high`."""

    low: float = 0.0
    high: float = 1.0

    def _fill(self, stream: _core.RandomStream, out: Array) -> None:
        stream.fill_uniform(out, self.low, self.high)


@dataclass(frozen=True)
class UniformInt(_Distribution[int]):
    """int64, from `low` up to but not including `high`."""

    low: int
    high: int
    _type_code = "q"

    def _fill(self, stream: _core.RandomStream, out: Array) -> None:
        stream.fill_integers(out, self.low, self.high)


@dataclass(frozen=True)
class Normal(_Distribution[float]):
    """float32 or float64."""

    mean: float = 0.0
    stddev: float = 1.0

    def _fill(self, stream: _core.RandomStream, out: Array) -> None:
        stream.fill_normal(out, self.mean, self.stddev)


@dataclass(frozen=True)
class TruncatedNormal(_Distribution[float]):
    """Normal within `bounds`, which are values; by default within two standard deviations."""

    mean: float = 0.0
    stddev: float = 1.0
    bounds: tuple[float, float] | None = None

    def _fill(self, stream: _core.RandomStream, out: Array) -> None:
        if self.bounds is None:
            stream.fill_truncated_normal(out, self.mean, self.stddev)
        else:
            stream.fill_bounded_normal(out, self.mean, self.stddev, *self.bounds)


@dataclass(frozen=True)
class Bernoulli(_Distribution[int]):
    """bool or uint8: 1 with this probability, else 0."""

    probability: float
    _type_code = "B"

    def _fill(self, stream: _core.RandomStream, out: Array) -> None:
        stream.fill_bernoulli(out, self.probability)


class RandomStream:
    """2^64 draws, fixed by the master seed (or a context's) and the stream's purpose.

    Asking for a stream again starts it again. Each draw takes one position, whatever its
    distribution. A stream can be copied and pickled.
    """

    def __init__(self, seed: Context | int, purpose: str) -> None:
        # A pickle stores the root stream's arguments, and the calls that lead from it to this one.
        self._origin = (master_seed_of(seed), purpose)
        self._path: tuple[tuple[str, tuple[int, ...]], ...] = ()
        self._stream = _core.RandomStream(*self._origin)

    def for_leaf(self, step: int, leaf: int) -> "RandomStream":
        """An independent stream for one micro-batch, whichever rank computes it."""
        return self._child("for_leaf", step, leaf)

    def for_sample(self, step: int, sample: int) -> "RandomStream":
        """An independent stream for one sample, whichever leaf holds it."""
        return self._child("for_sample", step, sample)

    def for_seed(self, seed: int) -> "RandomStream":
        """An independent stream for an operation that has a seed of its own."""
        return self._child("for_seed", seed)

    def for_rank(self, rank: int) -> "RandomStream":
        """An independent stream for one rank. What uses it depends on the number of ranks."""
        return self._child("for_rank", rank)

    @property
    def position(self) -> int:
        """The number of the next draw."""
        return self._stream.position

    def seek(self, position: int) -> None:
        """Makes `position` the number of the next draw."""
        self._stream.position = _unsigned("a position", position)

    def fill(self, out: _Out, distribution: _Distribution[Any]) -> _Out:
        """Draws each element of `out`, in its own type and in row-major order, and returns it.

        Of a tensor that FSDP2 has sharded, each rank draws only its own part of these values.
        """
        if _shards.is_sharded(out):
            self._fill_shard(out, distribution)
            return out
        host, copy_back = _arrays.writable_dense(out, on_host=True)
        distribution._fill(self._stream, host)
        copy_back()
        return out

    def draw(self, distribution: _Distribution[_Value]) -> _Value:
        """One value. A real one is a float64, which differs from the float32 at its position."""
        one: Any = array.array(distribution._type_code, [0])
        value: _Value = self.fill(one, distribution)[0]
        return value

    def bits(self) -> int:
        """64 random bits, such as a seed for another generator."""
        return self._stream.bits()

    def permutation(self, count: int) -> list[int]:
        """The numbers below `count`, in the order in which the C++ `shuffle` would put them."""
        return self._stream.permutation(_unsigned("a count", count))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._origin, self._path, self.position

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._origin, self._path, position = state
        self._stream = _core.RandomStream(*self._origin)
        for method, numbers in self._path:
            self._stream = getattr(self._stream, method)(*numbers)
        self.seek(position)

    def _fill_shard(self, tensor: Array, distribution: _Distribution[Any]) -> None:
        start = self.position
        self.seek(start + _shards.own_rows(tensor).start * _shards.row_size(tensor))
        try:
            self.fill(_shards.shard_of(tensor), distribution)
        finally:
            self.seek(start)
        self.seek(start + tensor.numel())

    def _child(self, method: str, *numbers: int) -> "RandomStream":
        numbers = tuple(_unsigned(f"an argument of {method}", number) for number in numbers)
        child = RandomStream.__new__(RandomStream)
        child.__setstate__((self._origin, (*self._path, (method, numbers)), 0))
        return child


class Sampler:
    """Says which samples each leaf of each step trains on.

    Each epoch is one shuffle of all `samples`, cut into steps of `batch_size` (over all ranks) and
    those into `leaves`. An epoch's last step may be short. Steps count from 0 through all epochs.
    A sampler has no state, so any step can be asked for at any time.
    """

    def __init__(
        self,
        seed: Context | int,
        samples: int,
        batch_size: int,
        leaves: int = 1,
        shuffle: bool = True,
        purpose: str = "samples",
    ) -> None:
        self._arguments = (
            master_seed_of(seed),
            samples,
            batch_size,
            leaves,
            bool(shuffle),
            purpose,
        )
        self._sampler = _core.Sampler(*self._arguments)

    @property
    def leaves(self) -> int:
        return self._arguments[3]

    @property
    def steps_per_epoch(self) -> int:
        return self._sampler.steps_per_epoch()

    def epoch_of(self, step: int) -> int:
        """The epoch that `step` belongs to. Both count from 0."""
        return self._sampler.epoch_of(step)

    def batch_size(self, step: int) -> int:
        """How many samples all leaves of `step` hold together: what to divide their sum by."""
        return self._sampler.batch_size(step)

    def samples(self, step: int, leaf: int) -> list[int]:
        """The numbers of one leaf's samples. In a short step some leaves may have none."""
        return self._sampler.samples(step, leaf)

    def sample_at(self, epoch: int, position: int) -> int:
        """The sample that comes at `position` in the order of `epoch`."""
        return self._sampler.sample_at(epoch, position)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, self._arguments


def master_seed_of(seed: Context | int) -> int:
    if isinstance(seed, _core.Group) and not isinstance(seed, Context):
        raise bad_input("a group has no seed; pass the context that init() returned")
    return seed.master_seed if isinstance(seed, Context) else _unsigned("a seed", seed)


def _unsigned(role: str, number: int) -> int:
    number = operator.index(number)
    if not 0 <= number < 2**64:
        raise bad_input(f"{role} cannot be {number}; use a whole number from 0 to 2^64-1")
    return number
