"""`GradientSum`, the step driver for a training loop of the user's own."""

import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch

from distinit import _caller, _core
from distinit._core import Group
from distinit._errors import bad_input
from distinit._random import Sampler
from distinit._sharing import errors_shared
from distinit.torch import _dealing
from distinit.torch._data import refuse_batch_samplers
from distinit.torch._driver import Driver, StepRequest
from distinit.torch._loader import Step
from distinit.torch._rank import seed_generators

_Item = TypeVar("_Item")


class GradientSum:
    """Sums a module's gradients over a fixed number of leaves (micro-batches), in one fixed tree.

    Making one is collective on `dist`, the context or any group, whose ranks share the leaves. It
    follows the module's parameters as they are at each step, and sums on GPUs if they are
    there. Given a `Sampler` in place of a count, it takes that sampler's leaves and skips
    those without samples, as `BatchSampler` does.

    A step computes what DDP would compute on `leaves` devices. Each leaf starts from the parameters
    and buffers as they were when the step began, and afterwards every rank has what leaf 0 wrote to
    them. BatchNorm's running statistics take in all leaves, in order. A parameter that no leaf uses
    gets no gradient, as in plain PyTorch, or with `unused="zeros"` a gradient of zeros.

    With `overlap`, gradients travel between hosts or GPUs while the backward pass of a rank's last
    leaf is still running. The bits are the same.

    `max_ranks` is the most ranks that the run will ever have. The leaves are then divided into that
    many runs, each of which accumulates in place as plain PyTorch does, and the tree adds the runs.
    That saves memory and time, and gives other bits than the default.

    FSDP2's `fully_shard` may have wrapped the module or its layers, on a mesh of the ranks of
    `dist`. Each rank then gets its shards of the sum, with the same bits on any number of ranks.
    """

    def __init__(
        self,
        dist: Group,
        module: torch.nn.Module,
        leaves: int | Sampler,
        *,
        name: str = "",
        unused: Literal["zeros", "none"] | None = None,
        overlap: bool = False,
        max_ranks: int | None = None,
    ) -> None:
        self._group = dist
        self._sampler = leaves if isinstance(leaves, Sampler) else None
        count = leaves.leaves if isinstance(leaves, Sampler) else leaves
        name = name or _caller.site()
        with errors_shared(dist):
            if unused not in (None, "zeros", "none"):
                raise bad_input(f"unused cannot be {unused!r}; use 'zeros' or 'none'")
            self._max_ranks = _dealing.effective_max_ranks(max_ranks, count)
        self._count = count
        self._driver = Driver(
            dist,
            module,
            count,
            name,
            max_ranks=self._max_ranks,
            overlap=bool(overlap),
            unused_get_zeros=unused == "zeros",
        )

    @property
    def is_repeat(self) -> bool:
        """Whether the loop's body runs for a spot check, and so must not count its loss.

        With the option `spot_check`, a step sometimes yields one more micro-batch, of any rank.
        Its gradients and its writes to the model are dropped.
        """
        return self._driver.is_repeat

    def my_leaves(self) -> range:
        """The leaves that this rank computes, if any. They are consecutive without sharding."""
        return self._driver.my_leaves

    def leaves(self, step: int, *, stream: str | None = None) -> Iterator[int]:
        """Collective; run it to its end. Yields each of this rank's leaves after `seed_leaf`.

        It drops the old gradients first, and ends by setting each `grad` to the sum over all ranks'
        leaves. A leaf that gives a parameter no gradient counts as zeros. Nothing is divided.
        A step that has run before is an error, since it would repeat its random draws. So if a step
        has several passes, give each a `stream`.
        """
        _core.leave_micro_batch()
        with errors_shared(self._group):
            step = operator.index(step)
            if not 0 <= step < 2**63:
                raise bad_input(f"a step cannot be {step}; count from 0")
            is_checked = _core.context_of(self._group).options["spot_check"] != "off"
            if self._driver.is_sharded or self._max_ranks is not None or is_checked:
                refuse_batch_samplers(self._group, self._count)
        sampler, dist = self._sampler, _core.context_of(self._group)
        work = {
            leaf: leaf
            for leaf in self.my_leaves()
            if sampler is None or sampler.samples(step, leaf)
        }
        request = StepRequest(
            step,
            draws=("", step) if stream is None else None,
            is_full=sampler is None or sampler.batch_size(step) >= self._count,
            seed=lambda leaf: seed_generators(dist, step, leaf, stream or ""),
        )
        return _Loop(self._driver, request, work)

    def micro_batches(self, step: Step, *, stream: str | None = None) -> Iterator[Any]:
        """As `leaves`, but yields this rank's batches of a `StepLoader`'s step."""
        _core.leave_micro_batch()
        with errors_shared(self._group):
            if not isinstance(step, Step):
                raise bad_input(
                    f"the step cannot be a {type(step).__name__}; pass a step from a StepLoader, or"
                    " call leaves() with the step's number"
                )
            if step._plan.micro_batches != self._count or not step._is_shared_like(self._group):
                raise bad_input(
                    f"the StepLoader has {step._plan.micro_batches} micro-batches, and this"
                    f" GradientSum adds {self._count}; give both the same number and the same group"
                )
            if step._loader.max_ranks != self._max_ranks:
                raise bad_input(
                    f"the StepLoader has max_ranks={step._loader.max_ranks}, and this GradientSum"
                    f" has max_ranks={self._max_ranks}; give both the same"
                )
            batches = step._batches_dealt(in_rounds=self._driver.is_sharded)
        return _Loop(self._driver, step._request(stream), batches)


class _Loop(Iterator[_Item]):
    """The iterator that runs one step. It yields `work[leaf]` for each of this rank's leaves.

    An optimizer may run in the body of the user's `for` loop, but not after a `break`. The program
    may keep this object in a variable, so its lifetime does not tell the two apart. Each `for`
    loop therefore gets an iterator of its own, which Python destroys when that loop is left.
    """

    def __init__(self, driver: Driver, request: StepRequest, work: Mapping[int, _Item]) -> None:
        self._running_loops: weakref.WeakSet[Iterator[_Item]] = weakref.WeakSet()
        driver.optimizers.begin_step(driver.group, request.number, self._running_loops)
        self._items = _run_step(driver, request, work)

    def __iter__(self) -> Iterator[_Item]:
        loop = (item for item in self._items)
        self._running_loops.add(loop)
        return loop

    def __next__(self) -> _Item:
        return next(self._items)


def _run_step(driver: Driver, request: StepRequest, work: Mapping[int, _Item]) -> Iterator[_Item]:
    with driver.step(request):
        for _, item in driver.micro_batches(work):
            yield item
        driver.end_micro_batches()
        driver.finish()
