"""Times the steps of a model that FSDP2 has sharded, under distinit and under stock FSDP2 on Gloo.

The ways take turns step by step, so that a change in the host's speed affects them equally. A step
includes clipping and AdamW.
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import small_transformer
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distinit
import distinit.torch

OURS, PEER, DEFERRING = WAYS = "distinit", "stock", "stock-no-sync"


def sharded(model: torch.nn.Module, way: str) -> torch.nn.Module:
    # distinit changes PyTorch's clipping on the meshes that it trains on, so each way has its own.
    mesh = init_device_mesh("cpu", (dist.size,), mesh_dim_names=(way,))
    for layer in (*model.children(), model):
        fully_shard(layer, mesh=mesh)
    return model


class Contender:
    def __init__(
        self,
        way: str,
        model: torch.nn.Module,
        loss_of: Callable[[torch.nn.Module, int], torch.Tensor],
    ) -> None:
        self.model = model
        self.seconds: list[float] = []
        self.sent_bytes: list[int] = []
        self._way, self._loss_of = way, loss_of
        self._optimizer = torch.optim.AdamW(model.parameters())
        if way == OURS:
            self._gradients = distinit.torch.GradientSum(dist, model, micro_batches)

    def take_step(self, step: int) -> None:
        distinit.barrier(dist)
        start, sent = time.perf_counter(), bytes_sent()
        self._backward(step)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self.seconds.append(max(distinit.allgather_object(dist, time.perf_counter() - start)))
        self.sent_bytes.append(bytes_sent() - sent)

    def _backward(self, step: int) -> None:
        if self._way == OURS:
            for leaf in self._gradients.leaves(step):
                (self._loss_of(self.model, leaf) / micro_batches).backward()
            return
        self._optimizer.zero_grad()
        own_leaves = range(dist.rank, micro_batches, dist.size)
        for leaf in own_leaves:
            self.model.set_requires_gradient_sync(self._way != DEFERRING or leaf == own_leaves[-1])
            (self._loss_of(self.model, leaf) / len(own_leaves)).backward()


def bytes_sent() -> int:
    """What this host has sent on its network interfaces, other than loopback."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()[2:]
    counters = (line.split(":") for line in lines)
    return sum(int(fields.split()[8]) for name, fields in counters if name.strip() != "lo")


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def compare_speed(rounds: int) -> None:
    batches = small_transformer.make_tokens(micro_batches).split(small_transformer.SAMPLES)

    def loss_of(model: torch.nn.Module, leaf: int) -> torch.Tensor:
        return small_transformer.loss_of(model, batches[leaf])

    ways = WAYS if micro_batches > dist.size else (OURS, PEER)
    # Without dropout, so that all ways must give the same gradients.
    models = {way: sharded(small_transformer.make_model().eval(), way) for way in ways}
    contenders = {way: Contender(way, model, loss_of) for way, model in models.items()}
    warm_up = 2
    for step in range(warm_up + rounds):
        for way in sorted(contenders, reverse=step % 2 == 1):
            contenders[way].take_step(step)
        if step == 0:
            first, *others = (
                [tensor.grad.to_local() for tensor in model.parameters()]
                for model in models.values()
            )
            for gradients in others:
                torch.testing.assert_close(gradients, first, rtol=1e-3, atol=1e-5)

    ours = contenders.pop(OURS)
    for way, peer in contenders.items() if dist.rank == 0 else ():
        pairs = list(zip(ours.seconds, peer.seconds, strict=True))[warm_up:]
        low, ratio, high = statistics.quantiles(own / other for own, other in pairs)
        line = (
            f"{1000 * statistics.median(ours.seconds):8.1f} ms  {ratio:.3f} ({low:.2f}-{high:.2f})"
        )
        if dist.node_count > 1:
            sent, peer_sent = (statistics.median(side.sent_bytes) / 2**20 for side in (ours, peer))
            line += f"  {sent:.1f} MiB sent against {peer_sent:.1f}"
        print(f"{line}  compared with {way}")


def measure_memory(way: str) -> None:
    """The model has 101M parameters and hardly any activations, so its state dominates."""
    before = peak_mib()
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(24)))
    for layer in sharded(model, way).to_empty(device="cpu").children():
        layer.reset_parameters()
    contender = Contender(way, model, lambda model, _leaf: model(torch.randn(4, 2048)).sum())
    for step in range(3):
        contender.take_step(step)
    peak, growth = max(distinit.allgather_object(dist, (peak_mib(), peak_mib() - before)))
    if dist.rank == 0:
        print(f"{way}: peak memory {peak:.0f} MiB, of which {growth:.0f} came with the model")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("micro_batches", type=int, help="for each rank")
parser.add_argument("--rounds", type=int, default=21)
parser.add_argument("--memory", choices=WAYS, help="run only this way, and print the peak memory")
arguments = parser.parse_args()

dist = distinit.init(seed=1, seed_derivation="shared", gpus="none", intra_op_threads=1)
distinit.torch.init_process_group(dist, "gloo")
micro_batches = arguments.micro_batches * dist.size
if arguments.memory:
    measure_memory(arguments.memory)
else:
    compare_speed(arguments.rounds)
torch.distributed.destroy_process_group()
