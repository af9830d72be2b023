"""Counts what a training step costs on the mock GPUs, and prints rank 0's counts as JSON."""

import contextlib
import ctypes
import json
import unittest.mock

import torch
from torch_probe import Drawn, drawn

import distinit
import distinit.torch

dist = distinit.init(seed=1, deterministic=True)
gpu = distinit.torch.device(dist)
mock = ctypes.CDLL("libcuda.so.1")
ELEMENTS = 1 << 17


@contextlib.contextmanager
def counted(counts):
    """No transfer can finish within the block, so a host that polls for one never leaves it."""

    def read():
        return {
            "waits": mock.mockCount(b"waits"),
            "bytes to the host": mock.mockCount(b"bytes to the host"),
            "exchanges": distinit._core.collective_count(dist),
        }

    torch.cuda.synchronize()
    mock.mockHoldTransfers(1)
    before = read()
    yield
    counts.update({name: count - before[name] for name, count in read().items()})
    mock.mockHoldTransfers(0)


def steady_step(overlap):
    """The model has running statistics, a large frozen tensor and a buffer."""
    model = torch.nn.BatchNorm1d(ELEMENTS // 8)
    model.frozen = torch.nn.Parameter(drawn(0, ELEMENTS), requires_grad=False)
    model.register_buffer("table", drawn(1, 5))
    model.to(gpu)
    total = distinit.torch.GradientSum(dist, model, 3 * dist.size, overlap=overlap)
    counts, addresses = {}, []
    for step in range(4):
        with counted(counts) if step == 3 else contextlib.nullcontext():
            for leaf in total.leaves(step, stream=""):
                (Drawn.apply(model.weight, leaf) + Drawn.apply(model.bias, leaf)).backward()
                model.running_mean.copy_(drawn(leaf, ELEMENTS // 8), non_blocking=True)
                model.num_batches_tracked.copy_(torch.tensor(step + 1), non_blocking=True)
        addresses.append(model.weight.grad.data_ptr())
    return counts | {"keeps its addresses": len(set(addresses[1:])) == 1}


def read_on_other_streams():
    """The mocks end the process if one of these copies has a race."""
    model, side = torch.nn.ParameterList([drawn(0, 64)]).to(gpu), torch.cuda.Stream()
    total, copies = distinit.torch.GradientSum(dist, model, 2 * dist.size, overlap=True), []
    for step in range(4):
        for leaf in total.leaves(step, stream=""):
            Drawn.apply(model[0], leaf).backward()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            copies.append(model[0].grad.clone())
        model[0].grad.record_stream(side)
    work = distinit.allreduce_async(dist, drawn(0, 64).to(gpu))
    work.wait_on_stream()
    with torch.cuda.stream(side):
        copies.append(work.wait_on_stream().clone())
    torch.cuda.synchronize()
    return copies[0].cpu().equal(copies[3].cpu()) and copies[4].cpu().equal(
        dist.size * drawn(0, 64)
    )


def kept_nan():
    model = torch.nn.ParameterList([drawn(0, 1)]).to(gpu)
    for _ in distinit.torch.GradientSum(dist, model, 1).leaves(0, stream=""):
        model[0].grad = torch.tensor([-1], dtype=torch.int32).view(torch.float32).to(gpu)
    return model[0].grad.cpu().view(torch.int32).item()


def audit():
    model, counts = torch.nn.Linear(256, 256, bias=False), {}
    model.weight.data = drawn(0, (256, 256)).to(gpu)
    with counted(counts):
        distinit.torch.audit_module(distinit.Audit(dist), 0, model)
    return counts


def back_end():
    distinit.torch.init_process_group(dist, "distinit")
    own, counts = drawn(dist.rank, 4).to(gpu), {}
    whole = [torch.empty(4 * dist.size, device=gpu) for _ in range(3)]
    torch.distributed.all_gather_single(whole[0], own)
    with counted(counts):
        first = torch.distributed.all_gather_single(whole[1], own, async_op=True)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            second = torch.distributed.all_gather_single(whole[2], own, async_op=True)
        second.wait()
        first.wait()
    expected = torch.cat([drawn(rank, 4) for rank in range(dist.size)])
    assert all(tensor.cpu().equal(expected) for tensor in reversed(whole))
    torch.distributed.destroy_process_group()
    return counts["waits"]


def extra_copies(max_ranks):
    """The peak of device memory beyond the weights and their gradients, in copies of those."""
    model = torch.nn.ParameterList([drawn(0, 16 * ELEMENTS)]).to(gpu)
    before = torch.cuda.memory_allocated()
    micro_batches = 32 * dist.size
    total = distinit.torch.GradientSum(
        dist, model, micro_batches, overlap=True, max_ranks=max_ranks
    )
    torch.cuda.reset_peak_memory_stats()
    # The mocks cannot run PyTorch's addition, so only one micro-batch has a gradient.
    for leaf in total.leaves(0, stream=""):
        if leaf == total.my_leaves()[-1]:
            Drawn.apply(model[0], leaf).backward()
    return round((torch.cuda.max_memory_allocated() - before) / model[0].nbytes - 1, 1)


def error_without_room():
    """PyTorch's own report of a full GPU needs more of the driver than the mock has."""
    model, stock_empty = torch.nn.ParameterList([drawn(0, 16 * ELEMENTS)]).to(gpu), torch.empty

    def empty(size, **options):
        if size > 3 * model[0].nbytes:
            raise torch.cuda.OutOfMemoryError
        return stock_empty(size, **options)

    total = distinit.torch.GradientSum(dist, model, 32 * dist.size)
    try:
        with unittest.mock.patch("torch.empty", empty):
            next(total.leaves(0, stream=""))
    except distinit.Error as error:
        return str(error)
    return "no error"


costs = {
    "with overlap": steady_step(overlap=True),
    "without overlap": steady_step(overlap=False),
    "audit": audit(),
    "other streams": read_on_other_streams(),
    "NaN": kept_nan(),
    "waits of the back end": back_end(),
    "copies with max_ranks": extra_copies(dist.size),
    "copies by default": extra_copies(None),
    "without room": error_without_room(),
}
if dist.rank == 0:
    print(json.dumps(costs))
