"""What the adapters of Trainer and Lightning share."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from distinit import _core, _log, _startup
from distinit._audit import Audit
from distinit._collectives import allgather_object
from distinit._core import Context, Group
from distinit._errors import Error, bad_input
from distinit._frameworks import generators_kept
from distinit._patching import replaced
from distinit._random import RandomStream
from distinit.torch._digest import digest_of
from distinit.torch._gradients import GradientSum
from distinit.torch._loader import Step
from distinit.torch._process_group import init_process_group
from distinit.torch._rank import device, seed_all_generators
from distinit.torch._state import audit_module, broadcast_parameters

_Result = TypeVar("_Result")

_COLLECTIVES = [
    name
    for name in dir(torch.distributed)
    if name.startswith(("all_", "barrier", "broadcast", "gather", "reduce", "scatter"))
    and name != "reduce_op"
]
_is_in_micro_batch = False


def start(seed: int | None) -> Context:
    """Collective. Starts distinit and `torch.distributed`, unless the script has."""
    options: _startup.Options = {"seed": seed, "seed_derivation": "shared"}
    if not os.environ.get("DISTINIT_DETERMINISTIC"):
        options["deterministic"] = True
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    dist = _startup.init_unless_done(options)
    if torch.are_deterministic_algorithms_enabled() and not was_deterministic:
        # It would write every new tensor twice, and matters only to a program with a bug.
        torch.utils.deterministic.fill_uninitialized_memory = False
    if _core.is_child_process():
        return dist

    if not torch.distributed.is_initialized():
        with generators_kept():
            init_process_group(dist)
        atexit.register(_end_process_group)
    theirs = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if theirs != (dist.rank, dist.size):
        raise bad_input(
            f"torch.distributed has this process as rank {theirs[0]} of {theirs[1]}, and MPI as"
            f" rank {dist.rank} of {dist.size}; start the job with mpirun or srun"
        )
    return dist


def unsupported(feature: str, reason: str) -> Error:
    return bad_input(f"{feature} is not supported: {reason}")


@contextlib.contextmanager
def micro_batch() -> Iterator[None]:
    """Within it, a collective of `torch.distributed` is an error rather than a hang."""
    with (
        replaced(sys.modules[__name__], _is_in_micro_batch=True),
        replaced(torch.distributed, **_guarded_collectives()),
    ):
        yield


def require_outside_micro_batch(call: str) -> None:
    # A framework's handler may save a checkpoint before the micro-batch has been unwound.
    if _is_in_micro_batch and sys.exc_info()[1] is None:
        raise unsupported(
            f"{call} inside a micro-batch",
            "ranks run different numbers of them; call it in a callback or another hook",
        )


@functools.cache
def _guarded_collectives() -> dict[str, Callable[..., Any]]:
    def guard(name: str, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        require_outside_micro_batch(f"torch.distributed.{name}")
        return collective(*arguments, **options)

    stock = vars(torch.distributed)
    return {name: functools.partial(guard, name, stock[name]) for name in _COLLECTIVES}


def gather(group: Group, results: list[_Result], name: str) -> list[_Result]:
    """Collective. The results of all ranks' micro-batches, in their order."""
    return [result for own in allgather_object(group, results, name=name) for result in own]


class Training:
    """One model's optimizer steps. Making one is collective, and copies rank 0's model."""

    def __init__(self, dist: Context, module: torch.nn.Module, micro_batches: int) -> None:
        _warn_unless_repeatable(dist)
        broadcast_parameters(dist, module)
        self._dist = dist
        self._module = module
        self._gradients = GradientSum(
            dist, module, micro_batches, name="training", unused="none", overlap=True
        )
        self._audit = Audit(dist) if "trace" in dist.options else None

    def run(
        self,
        step: Step,
        number: int,
        compute: Callable[[int, Any], tuple[torch.Tensor | None, _Result]],
    ) -> tuple[list[float], list[_Result]]:
        """Collective. `compute(leaf, batch)` runs a backward pass, and returns its loss and more.

        Leaves the gradients summed, and returns the losses and the rest from all micro-batches.
        """
        step.number = number
        leaves, own = iter(step._batches), []
        # Optimizers such as L-BFGS run a step several times, and want the same draws.
        for batch in self._gradients.micro_batches(step, stream=""):
            leaf = next(leaves)
            if self._audit is not None:
                self._audit.record(number, "batch", leaf, {"digest": digest_of(batch)})
            with micro_batch():
                own.append(compute(leaf, batch))
        # Only now, since reading a loss waits for its GPU.
        results = [(0.0 if loss is None else loss.item(), rest) for loss, rest in own]
        if self._audit is not None:
            for leaf, (loss, _) in zip(step._batches, results, strict=True):
                self._audit.record(number, "loss", leaf, torch.tensor(loss))
        results = gather(self._dist, results, "losses")
        return [loss for loss, _ in results], [rest for _, rest in results]

    def audit(self, number: int) -> None:
        """Collective, after the optimizer's step."""
        if self._audit is not None:
            audit_module(self._audit, number, self._module)


def seed_between_micro_batches(step: Step) -> None:
    """So that callbacks and optimizers draw alike on all ranks, and after a resume."""
    step._seed(0, "between micro-batches")


def seed_epoch(dist: Context, seed: int, epoch: int, purpose: str = "epoch") -> None:
    """The same, for what runs before an epoch's first step."""
    seed_all_generators(dist, RandomStream(seed, purpose).for_seed(epoch))


@functools.cache
def _warn_unless_repeatable(dist: Context) -> None:
    options: Mapping[str, str] = dist.options
    has_fixed_threads = (
        options["intra_op_threads"] != "auto" or options["allow_parallel_threads"] == "off"
    )
    if dist.rank != 0 or dist.deterministic:
        return
    if device(dist).type != "cpu" or not has_fixed_threads:
        _log.warn(
            "the bits may depend on the layout, through the thread count or the GPU's kernels;"
            " pass deterministic=True to distinit.init()"
        )


def _end_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
