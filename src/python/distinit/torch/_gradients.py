"""The loop over this rank's leaves."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from distinit import _caller, _core
from distinit._core import Context
from distinit._frameworks import generators_kept
from distinit._random import Sampler
from distinit._sums import Device, TreeSum, exact_sum, leaves_of
from distinit.torch._layers import warn_of_layers
from distinit.torch._rank import device, load_numpy_generator, seed_leaf


class GradientSum:
    """Sums a module's gradients over a fixed number of leaves (micro-batches), in one fixed tree.

    Making one is collective. It takes the parameters that require a gradient at that time, so move
    the module to its device first. Given a `Sampler` in place of a count, it takes that sampler's
    leaves and skips those without samples, as `BatchSampler` does.
    """

    def __init__(
        self, dist: Context, module: torch.nn.Module, leaves: int | Sampler, *, name: str = ""
    ) -> None:
        self._dist = dist
        self._module = module
        self._sampler = leaves if isinstance(leaves, Sampler) else None
        self._is_first_step = True
        count = leaves.leaves if isinstance(leaves, Sampler) else leaves
        self._my_leaves = leaves_of(dist, count)

        name = name or _caller.site()
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        by_type = defaultdict(list)
        for parameter in trained:
            by_type[parameter.dtype].append(parameter)
        route = _agree_on_route(dist, trained, name)
        self._groups = [_Group(dist, members, count, route, name) for members in by_type.values()]

    def my_leaves(self) -> range:
        return self._my_leaves

    def leaves(self, step: int) -> Iterator[int]:
        """Collective; run it to its end. Yields each of this rank's leaves after `seed_leaf`.

        It drops the old gradients first, and ends by setting each `grad` to the sum over all ranks'
        leaves. A leaf that gives a parameter no gradient counts as zeros. Nothing is divided.
        """
        if self._is_first_step and self._dist.rank == 0:
            warn_of_layers(self._module)
        self._is_first_step = False

        for group in self._groups:
            group.begin()
        # Else draws after the loop would go on from this rank's last leaf.
        load_numpy_generator()
        with generators_kept():
            for leaf in self._my_leaves:
                if self._sampler is None or self._sampler.samples(step, leaf):
                    seed_leaf(self._dist, step, leaf)
                    yield leaf
                for group in self._groups:
                    group.add(leaf)
        for group in self._groups:
            group.finish()


def _agree_on_route(dist: Context, parameters: list[torch.nn.Parameter], name: str) -> Device:
    """On the GPUs if every rank that has one keeps all its parameters there; else on the hosts."""
    place = device(dist)
    can = not dist.gpus or (
        place.type == "cuda" and all(parameter.device == place for parameter in parameters)
    )
    objections = exact_sum(dist, not (can and _core.built_with_cuda()), name=name)
    gpu_ranks = exact_sum(dist, bool(dist.gpus), name=name)
    return "cuda" if gpu_ranks and not objections else "cpu"


class _Group:
    """The parameters of one type, summed as one list."""

    def __init__(
        self,
        dist: Context,
        parameters: list[torch.nn.Parameter],
        leaves: int,
        route: Device,
        name: str,
    ) -> None:
        self._parameters = parameters
        self._type = parameters[0].dtype
        self._place = device(dist) if route == "cuda" else torch.device("cpu")
        sizes = [parameter.numel() for parameter in parameters]
        self._sum = TreeSum(dist, leaves, sizes, self._type, device=route, name=name)

    def begin(self) -> None:
        self._sum.reset()
        self._drop_gradients()

    def add(self, leaf: int) -> None:
        gradients = [parameter.grad for parameter in self._parameters]
        self._sum.add(leaf, [None if grad is None else grad.to(self._place) for grad in gradients])
        self._drop_gradients()

    def finish(self) -> None:
        totals = [
            torch.empty(parameter.shape, dtype=self._type, device=self._place)
            for parameter in self._parameters
        ]
        self._sum.finish(totals)
        for parameter, total in zip(self._parameters, totals, strict=True):
            if parameter.is_contiguous():
                parameter.grad = total.to(parameter.device)
            else:
                # Fused optimizers need a gradient to be laid out as its parameter is.
                parameter.grad = torch.empty_like(parameter).copy_(total)

    def _drop_gradients(self) -> None:
        """So that autograd moves the next ones in, and adds nothing."""
        for parameter in self._parameters:
            parameter.grad = None
