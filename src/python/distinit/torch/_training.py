"""What the adapters of the frameworks share: their start-up, and the training step."""

import atexit
import contextlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch

from distinit import _core, _frameworks, _startup, _strict
from distinit._audit import Audit
from distinit._collectives import allgather_object
from distinit._core import Context, Group
from distinit._errors import Error, bad_input
from distinit._frameworks import generators_kept
from distinit._random import RandomStream
from distinit._sharing import errors_shared
from distinit.torch._digest import digest_of
from distinit.torch._driver import Driver
from distinit.torch._host_copies import EndOfCopies, start_copy_to_host
from distinit.torch._loader import Step, StepLoader, require_micro_batches
from distinit.torch._process_group import start_for_adapter
from distinit.torch._rank import device, seed_all_generators
from distinit.torch._reading import batch_size_of
from distinit.torch._state import audit_module, broadcast_parameters

_Result = TypeVar("_Result")

# PyTorch compares its version with a string as a version, and not as text.
_OLDEST_PYTORCH = "2.11"


def start(seed: int | None, timeout: timedelta | None, *, wants_tf32: bool = False) -> Context:
    """Collective. Starts distinit and `torch.distributed`, unless the script has."""
    if torch.__version__ < _OLDEST_PYTORCH:
        raise bad_input(
            f"distinit's adapters cannot run on PyTorch {torch.__version__}; install"
            f" {_OLDEST_PYTORCH} or newer"
        )
    options: _startup.Options = {"seed": seed, "seed_derivation": "shared"}
    if not os.environ.get("DISTINIT_DETERMINISTIC"):
        options["deterministic"] = True
    # TF32 repeats exactly, so the script may have it.
    if (wants_tf32 or _frameworks.asks_for_tf32(torch)) and not os.environ.get("DISTINIT_TF32"):
        options["tf32"] = True
    dist = _startup.init_unless_done(options)
    if _core.is_child_process():
        return dist

    if timeout is not None:
        _startup.honour_timeout(dist, timeout, may_shorten=True)
    if not torch.distributed.is_initialized():
        with generators_kept():
            start_for_adapter(dist)
        atexit.register(_end_process_group)
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if (rank, size) != (dist.rank, dist.size):
        raise bad_input(
            f"torch.distributed has this process as rank {rank} of {size}, and MPI as"
            f" rank {dist.rank} of {dist.size}; leave the ranks to the launcher, or set RANK and"
            " WORLD_SIZE before distinit starts"
        )
    return dist


def scripts_seed() -> int | None:
    """The seed that the script has set, if any. PyTorch's own seeds and ours have 64 bits."""
    seed: int = torch.initial_seed()
    return seed if seed < 2**32 else None


def unsupported(feature: str, reason: str) -> Error:
    return bad_input(f"{feature} is not supported: {reason}")


def micro_batches_of(given: int | None, accumulated: int) -> int:
    """Reconciles the arguments `micro_batches` and `gradient_accumulation_steps`."""
    count = int(accumulated) if given is None else given
    require_micro_batches(count)
    if accumulated not in (1, count):
        raise bad_input(
            f"micro_batches={count} contradicts gradient_accumulation_steps={accumulated}; a step"
            " has micro_batches batches on all ranks together, so leave the other out"
        )
    return count


def announce(dist: Context, steps: StepLoader, batch_size: int | None = None) -> None:
    """Prints one line, which shows that distinit is active and which global batch it uses."""
    if dist.rank != 0:
        return
    count, size = steps.micro_batches, batch_size or batch_size_of(steps.loader)
    batch = f"{count * size} ({count} x {size})" if size else f"of {count} of the loader's batches"
    _core.notify(
        f"training on {dist.size} rank{'s' * (dist.size > 1)}: {count}"
        f" micro-batch{'es' * (count > 1)} a step, global batch {batch}, seed {steps._seed}"
    )


def number_on(place: torch.device, value: float) -> torch.Tensor:
    """Unlike `torch.tensor`, this does not wait for a GPU. A value too large becomes infinite."""
    rounded = torch.tensor(value, device="cpu")
    return rounded if place.type == "cpu" else torch.full((), rounded.item(), device=place)


def gather(group: Group, results: dict[int, _Result], name: str) -> list[_Result]:
    """Collective. The results of all ranks' micro-batches in order, given this rank's by leaf."""
    return _in_leaf_order(allgather_object(group, results, name=name))


def _in_leaf_order(of_ranks: Iterable[dict[int, _Result]]) -> list[_Result]:
    by_leaf = {leaf: result for results in of_ranks for leaf, result in results.items()}
    return [by_leaf[leaf] for leaf in sorted(by_leaf)]


@dataclass(frozen=True)
class SharedCounts:
    """A number for each micro-batch, which all ranks need before the first runs."""

    # This rank's, by leaf.
    own: dict[int, float | None]
    # It is called with those of all micro-batches, in their order.
    receive: Callable[[list[float | None]], None]


class Training:
    """Runs one model's training steps for an adapter, and records them in the trace.

    Making one is collective, and copies rank 0's model to all ranks. A step's `number` counts the
    steps before it. The trace counts from 1, as checkpoints do.
    """

    def __init__(
        self, dist: Context, module: torch.nn.Module, micro_batches: int, max_ranks: int | None
    ) -> None:
        with errors_shared(dist):
            _require_repeatable(dist)
        broadcast_parameters(dist, module)
        self._dist = dist
        self._device = device(dist)
        self._module = module
        self._driver = Driver(
            dist, module, micro_batches, "training", max_ranks=max_ranks, overlap=True
        )
        self._audit = Audit(dist) if "trace" in dist.options else None
        # Whether a stop signal had reached any rank when the last step's micro-batches ended.
        self.has_seen_stop_signal = False

    @property
    def layers(self) -> list[torch.nn.Module]:
        """The model's layers, as they were when the latest step began."""
        return self._driver.layers

    @property
    def is_repeat(self) -> bool:
        """Whether `compute` runs for a spot check. Its result is then dropped."""
        return self._driver.is_repeat

    def run(
        self,
        step: Step,
        number: int,
        compute: Callable[[int, Any], tuple[torch.Tensor | None, _Result]],
        counts: SharedCounts | None = None,
    ) -> tuple[list[float], list[_Result]]:
        """Collective. Runs this rank's micro-batches of `step`, and sums the gradients.

        `compute(leaf, batch)` runs a forward and a backward pass. It returns the loss and any other
        result that can be pickled, whose tensors may come from `start_copy_to_host`. This method
        returns the losses and the other results of all ranks' micro-batches, in their order.
        """
        computed = {}
        with self.step(step, number, counts) as driver:
            for leaf, batch in driver.micro_batches(step._batches):
                result = compute(leaf, batch)
                if not driver.is_repeat:
                    computed[leaf] = result
            return self.finish(number, computed)

    @contextlib.contextmanager
    def step(self, step: Step, number: int, counts: SharedCounts | None = None) -> Iterator[Driver]:
        """Collective. Begins a step. The block runs the driver's turns, and then calls `finish`.

        The exchange of `counts` also compares the ranks' samples, so their loader may defer that.
        """
        step.number = number
        driver = self._driver
        driver.optimizers.begin_step(self._dist, number)
        announcement = None if counts is None else pickle.dumps((step._summary(), counts.own))
        # Optimizers such as L-BFGS run a step several times, and want the same draws.
        with driver.step(step._request(stream=""), announcement) as announcements:
            if counts is not None:
                summaries, of_ranks = zip(*map(pickle.loads, announcements), strict=True)
                if len(set(summaries)) > 1:
                    step._require_same_samples()
                counts.receive(_in_leaf_order(of_ranks))
            if self._audit is not None:
                for leaf, batch in step._batches.items():
                    self._audit.record(number + 1, "batch", leaf, {"digest": digest_of(batch)})
            yield driver

    def finish(
        self, number: int, computed: Mapping[int, tuple[torch.Tensor | None, _Result]]
    ) -> tuple[list[float], list[_Result]]:
        """Collective. Sums the gradients, and exchanges what `run` calls results."""
        driver = self._driver
        # The driver's wait for the GPU serves these copies too.
        with errors_shared(self._dist):
            losses = {
                leaf: start_copy_to_host(loss)
                for leaf, (loss, _) in computed.items()
                if loss is not None
            }
            copies = EndOfCopies(self._device)
        driver.end_micro_batches()
        with errors_shared(self._dist):
            copies.wait()
            own = {
                leaf: (losses[leaf].item() if leaf in losses else 0.0, rest)
                for leaf, (_, rest) in computed.items()
            }
            message = pickle.dumps((own, _core.has_caught_stop_signal()))
        if self._audit is not None:
            for leaf, (loss, _) in own.items():
                self._audit.record(number + 1, "loss", leaf, torch.tensor(loss))
        messages = driver.finish(message)
        of_ranks, signals = zip(*map(pickle.loads, messages), strict=True)
        self.has_seen_stop_signal = any(signals)
        results = _in_leaf_order(of_ranks)
        return [loss for loss, _ in results], [rest for _, rest in results]

    def audit(self, number: int) -> None:
        """Collective. Records the gradients and weights after the optimizer's step, if tracing."""
        if self._audit is not None:
            audit_module(self._audit, number + 1, self._module)


def seed_between_micro_batches(step: Step) -> None:
    """Gives callbacks and optimizers the same random numbers on all ranks, and after a resume."""
    step._seed(0, "between micro-batches")


def seed_epoch(dist: Context, seed: int, epoch: int, purpose: str = "epoch") -> None:
    """Gives the code before an epoch's first step the same random numbers on all ranks."""
    seed_all_generators(dist, RandomStream(seed, purpose).for_seed(epoch))


def _require_repeatable(dist: Context) -> None:
    options: Mapping[str, str] = dist.options
    has_fixed_threads = (
        options["intra_op_threads"] != "auto" or options["allow_parallel_threads"] == "off"
    )
    if dist.deterministic or (device(dist).type == "cpu" and has_fixed_threads):
        return
    _strict.refuse(
        dist,
        "deterministic is off, so the bits would depend on the layout, through the thread count or"
        " the GPU's kernels; pass deterministic=True to distinit.init()",
    )


def _end_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
