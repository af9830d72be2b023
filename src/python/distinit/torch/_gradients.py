"""The loop over this rank's leaves."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch

from distinit import _caller, _core, _log
from distinit._core import Group
from distinit._errors import bad_input
from distinit._random import Sampler
from distinit._sharing import errors_shared
from distinit._sums import leaves_of
from distinit.torch import _optimizers, _subsets
from distinit.torch._layers import LayerWarnings
from distinit.torch._loader import Step
from distinit.torch._parameters import Parameters
from distinit.torch._rank import all_generators_kept, seed_generators
from distinit.torch._running_stats import RunningStats

_Item = TypeVar("_Item")

_UNUSED_GET_ZEROS = {None: None, "zeros": True, "none": False}


class GradientSum:
    """Sums a module's gradients over a fixed number of leaves (micro-batches), in one fixed tree.

    Making one is collective on `dist`, the context or any group, whose ranks share the leaves. It
    follows the module's parameters as they are at each step, and sums on GPUs if they are
    there. Given a `Sampler` in place of a count, it takes that sampler's leaves and skips
    those without samples, as `BatchSampler` does.

    A parameter that no leaf of a step uses gets a gradient of zeros, or with `unused="none"` no
    gradient, as in plain PyTorch. Unless you choose, the first such step warns. BatchNorm's running
    statistics take in the leaves of all ranks, in order.

    With `overlap`, gradients travel between hosts or GPUs while the backward pass of a rank's last
    leaf is still running. The bits are the same.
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
    ) -> None:
        self._group = dist
        self._sampler = leaves if isinstance(leaves, Sampler) else None
        count = leaves.leaves if isinstance(leaves, Sampler) else leaves
        name = name or _caller.site()
        with errors_shared(dist):
            if unused not in _UNUSED_GET_ZEROS:
                raise bad_input(f"unused cannot be {unused!r}; use 'zeros' or 'none'")
            self._my_leaves = leaves_of(dist, count)
            self._check = _core.GradientCheck(dist, count, _UNUSED_GET_ZEROS[unused], name)
            self._parameters = Parameters(dist, module, count, name, overlap=bool(overlap))
        self._module, self._count, self._name = module, count, name
        self._layers = LayerWarnings(module)
        self._runs = 0
        self._tracker = _optimizers.tracker_of(dist, module)

    def my_leaves(self) -> range:
        """The consecutive leaves that this rank computes. There may be none."""
        return self._my_leaves

    def leaves(self, step: int, *, stream: str | None = None) -> Iterator[int]:
        """Collective; run it to its end. Yields each of this rank's leaves after `seed_leaf`.

        It drops the old gradients first, and ends by setting each `grad` to the sum over all ranks'
        leaves. A leaf that gives a parameter no gradient counts as zeros. Nothing is divided.
        If a step has several passes, give each a `stream`, so that their random draws differ.
        """
        with errors_shared(self._group):
            step = operator.index(step)
            if not 0 <= step < 2**63:
                raise bad_input(f"a step cannot be {step}; count from 0")
        self._tracker.begin(self._group, step)
        sampler, dist = self._sampler, _core.context_of(self._group)
        work = {
            leaf: leaf for leaf in self._my_leaves if sampler is None or sampler.samples(step, leaf)
        }
        return self._run(step, stream, work, functools.partial(seed_generators, dist, step))

    def micro_batches(self, step: Step, *, stream: str | None = None) -> Iterator[Any]:
        """As `leaves`, but yields this rank's batches of a `StepLoader`'s step."""
        with errors_shared(self._group):
            if not isinstance(step, Step):
                raise bad_input(f"the step cannot be a {type(step).__name__}; use a StepLoader's")
            if (step._pass.micro_batches, step._pass.my_leaves) != (self._count, self._my_leaves):
                raise bad_input(
                    f"the StepLoader deals {step._pass.micro_batches} micro-batches, and this"
                    f" GradientSum adds {self._count}; give both the same number and the same group"
                )
        self._tracker.begin(self._group, step.number)
        return self._run(step.number, stream, step._batches, step._seed)

    def _run(
        self,
        step: int,
        stream: str | None,
        work: Mapping[int, _Item],
        seed: Callable[[int, str], None],
    ) -> Iterator[_Item]:
        group, parameters = self._group, self._parameters
        if group.rank == 0:
            self._layers.before_step()
        _subsets.compare_pending(group)
        with errors_shared(group):
            stats = RunningStats(self._module)
            parameters.begin()
        self._runs = run = self._runs + 1

        try:
            # Otherwise draws after the loop would go on from this rank's last leaf.
            with all_generators_kept(_core.context_of(group)), stats.watching():
                for leaf in self._my_leaves:
                    with errors_shared(group):
                        parameters.begin_leaf(leaf)
                    if leaf in work:
                        seed(leaf, stream or "")
                        self._tracker.begin_leaf(sys._getframe(1))
                        yield work[leaf]
                    with errors_shared(group):
                        self._tracker.end_leaf()
                        parameters.end_leaf(leaf)
                        if leaf in work:
                            stats.end_leaf()
        except BaseException:
            # A loop that was left may be closed only after a later one has begun.
            if self._runs == run:
                parameters.abandon()
                # Whatever updates the weights must not take one leaf's gradients for the sum.
                if self._tracker.open_step == step:
                    self._tracker.forget_leaf()
                    parameters.drop_gradients()
            raise

        with _log.warnings_deferred():
            with errors_shared(group):
                report = parameters.report()
            parameters.finish(self._check.settle(step, stream is not None, bool(work), *report))
            stats.finish(group, self._name)
            self._tracker.end()
            if group.rank == 0:
                self._layers.after_step()
        if not work:
            _optimizers.initialize_scalers_without_a_loss()
