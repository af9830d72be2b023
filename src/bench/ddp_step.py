"""Times a small transformer's steps under each way of summing gradients, and under DDP on Gloo.

The ways take turns step by step, so that a change in the host's speed affects them equally.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable

import small_transformer
import torch
from torch.nn.parallel import DistributedDataParallel

import distinit
import distinit.horovod.torch as hvd
import distinit.torch

Backward = Callable[[int], None]


def with_gradient_sum(model: torch.nn.Module, *, overlap: bool) -> Backward:
    gradients = distinit.torch.GradientSum(dist, model, len(batches), overlap=overlap)

    def backward(step: int) -> None:
        for leaf in gradients.leaves(step, stream=""):
            (small_transformer.loss_of(model, batches[leaf]) / len(batches)).backward()

    return backward


def with_ddp(model: torch.nn.Module, *, backend: str, bucket_mib: int) -> Backward:
    group = torch.distributed.new_group(backend=backend)
    ddp = DistributedDataParallel(
        model, process_group=group, bucket_cap_mb=bucket_mib, gradient_as_bucket_view=True
    )
    own_leaves = distinit.leaves_of(dist, len(batches))

    def backward(_step: int) -> None:
        ddp.zero_grad()
        for leaf in own_leaves:
            with contextlib.nullcontext() if leaf == own_leaves[-1] else ddp.no_sync():
                (small_transformer.loss_of(ddp, batches[leaf]) / len(own_leaves)).backward()

    return backward


def with_horovod(model: torch.nn.Module) -> Backward:
    own_leaves = distinit.leaves_of(dist, len(batches))
    # This optimizer only reduces the gradients. `Contender` updates the weights for all ways.
    reducer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters()), backward_passes_per_step=len(own_leaves)
    )

    def backward(_step: int) -> None:
        reducer.zero_grad()
        for leaf in own_leaves:
            (small_transformer.loss_of(model, batches[leaf]) / len(own_leaves)).backward()
        reducer.synchronize()

    return backward


WAYS: dict[str, Callable[[torch.nn.Module], Backward]] = {
    "overlap": functools.partial(with_gradient_sum, overlap=True),
    "no-overlap": functools.partial(with_gradient_sum, overlap=False),
    "horovod": with_horovod,
    **{
        f"{backend}-{mib}": functools.partial(with_ddp, backend=backend, bucket_mib=mib)
        for backend in ("distinit", "gloo")
        for mib in (1, 4, 25)
    },
}


class Contender:
    def __init__(self, way: str) -> None:
        # Without dropout, so that all ways must give the same gradients.
        self.model = small_transformer.make_model().eval()
        self.seconds: list[float] = []
        self._backward = WAYS[way](self.model)
        self._optimizer = torch.optim.AdamW(self.model.parameters())

    def take_step(self, step: int) -> None:
        distinit.barrier(dist)
        start = time.perf_counter()
        self._backward(step)
        self._optimizer.step()
        self.seconds.append(max(distinit.allgather_object(dist, time.perf_counter() - start)))


def require_same_gradients(models: list[torch.nn.Module]) -> None:
    first, *others = ([tensor.grad for tensor in model.parameters()] for model in models)
    for gradients in others:
        torch.testing.assert_close(gradients, first, rtol=1e-3, atol=1e-5)


def print_ratios(times: dict[str, list[float]]) -> None:
    """Compares each way with Gloo at the bucket size that was fastest."""
    peer = min(
        (way for way in times if "gloo" in way), key=lambda way: statistics.median(times[way])
    )
    for way, seconds in times.items():
        ratios = [ours / theirs for ours, theirs in zip(seconds, times[peer], strict=True)]
        low, ratio, high = statistics.quantiles(ratios)
        milliseconds = 1000 * statistics.median(seconds)
        figures = f"{milliseconds:8.1f} ms  {ratio:.3f} ({low:.2f}-{high:.2f})"
        print(f"{figures}  {way}, compared with {peer}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("micro_batches", type=int, help="for each rank")
parser.add_argument("--rounds", type=int, default=31)
parser.add_argument("--memory", choices=WAYS, help="run only this way, and print the peak memory")
arguments = parser.parse_args()

dist = distinit.init(seed=1, seed_derivation="shared", gpus="none", intra_op_threads=1)
distinit.torch.init_process_group(dist, "distinit")
hvd.init()
batches = small_transformer.make_tokens(arguments.micro_batches * dist.size).split(
    small_transformer.SAMPLES
)
contenders = {way: Contender(way) for way in ([arguments.memory] if arguments.memory else WAYS)}

# GradientSum and DDP learn the order of the gradients in their first steps.
WARM_UP = 3
for step in range(WARM_UP + arguments.rounds):
    for way in sorted(contenders, reverse=step % 2 == 1):
        contenders[way].take_step(step)
    if step == 0:
        require_same_gradients([contender.model for contender in contenders.values()])

if dist.rank == 0 and arguments.memory:
    small_transformer.print_peak_memory()
elif dist.rank == 0:
    print_ratios({way: contender.seconds[WARM_UP:] for way, contender in contenders.items()})
torch.distributed.destroy_process_group()
