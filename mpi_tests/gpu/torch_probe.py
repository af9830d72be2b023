"""torch_probe.py COMMAND: a user of PyTorch's CUDA tensors that checks what it gets.

`values` needs none of PyTorch's own kernels, so it also runs on the mock GPUs.
"""

import copy
import io
import sys

import torch

import distinit
import distinit.horovod.torch as hvd
import distinit.torch
from distinit.torch._sharding.buckets import RoundSum
from distinit.torch._sharding.sum_stream import SumStream

SHAPES = {torch.float32: [(7, 5), (3000,), ()], torch.bfloat16: [(33, 9)], torch.float64: [(11,)]}


def drawn(seed, shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def on_new_stream(device):
    return torch.cuda.stream(torch.cuda.Stream(device) if device.type == "cuda" else None)


def collectives(dist, device):
    def own(rows=6, dtype=torch.float32):
        return drawn(dist.rank, (rows, 3), dtype).to(device)

    shared, message = own(dtype=torch.complex64), own()
    distinit.broadcast(dist, shared, root=dist.size - 1)
    largest = distinit.allreduce_async(dist, own(dtype=torch.int32), "max")
    sending = distinit.send_async(dist, own(), (dist.rank + 1) % dist.size)
    distinit.receive(dist, message, (dist.rank - 1) % dist.size)
    sending.wait()

    total = distinit.TreeSum(dist, 5, 99, torch.bfloat16, device=device.type)
    for leaf in total.my_leaves():
        total.add(leaf, drawn(leaf, 99, torch.bfloat16).to(device))
    return [
        shared,
        message,
        largest.wait_on_stream(),
        total.finish_scatter(),
        distinit.allreduce(dist, own(dtype=torch.float16)),
        distinit.allgather_async(dist, own(dist.rank)).wait_on_stream(),
        distinit.allgather(dist, torch.empty(2, 0, device=device)),
        distinit.alltoall(dist, own(2 * dist.size)),
        distinit.reduce_scatter_sum(dist, own(7, torch.bfloat16)),
    ]


class Drawn(torch.autograd.Function):
    """Its gradient is made on the host."""

    @staticmethod
    def forward(context, parameter, seed):
        context.form = seed, parameter.shape, parameter.dtype, parameter.device
        return torch.zeros(())

    @staticmethod
    def backward(context, _gradient):
        *form, device = context.form
        return drawn(*form).to(device, non_blocking=True), None


def gradients(dist, device, overlap):
    model = torch.nn.ParameterList(
        drawn(0, shape, dtype).to(device) for dtype, shapes in SHAPES.items() for shape in shapes
    )
    total = distinit.torch.GradientSum(dist, model, 5, unused="zeros", overlap=overlap)
    results = []
    for step in range(3):
        for leaf in total.leaves(step, stream=""):
            # The last parameter is unused in odd leaves.
            used = list(model)[: -1 if leaf % 2 else None]
            sum(Drawn.apply(item, 10 * step + leaf) for item in used).backward()
            if step == 1 and leaf == 4:
                model[1].grad.data.copy_(drawn(77, model[1].shape))
        results += [parameter.grad.detach_() for parameter in model]
        torch.save(results, io.BytesIO())
        distinit.torch.audit_module(distinit.Audit(dist), step, model)
    return results


def written_state(dist, device):
    """Micro-batches write to buffers: in place, by assignment, and as BatchNorm does."""
    model = torch.nn.BatchNorm1d(3, affine=False)
    model.weight = torch.nn.Parameter(drawn(0, 3))
    for name, dtype in (("in_place", torch.uint8), ("assigned", torch.float32)):
        model.register_buffer(name, torch.zeros(7, dtype=dtype))
    total = distinit.torch.GradientSum(dist, model.to(device), 5, overlap=True)
    for step in range(3):
        for leaf in total.leaves(step, stream=""):
            for buffer in (model.in_place, model.running_mean, model.num_batches_tracked):
                buffer.copy_(buffer.cpu() + leaf + 1)
            model.assigned = (model.assigned.cpu() + drawn(10 * step + leaf, 7)).to(device)
    assert model.in_place.cpu().tolist() == [3] * 7
    return list(model.buffers())


def late_writes(dist, device):
    """A large frozen tensor is first written in step 2, when its copies wait in pinned memory."""
    model = torch.nn.ParameterList([drawn(0, 3), drawn(1, 100_000)]).to(device)
    frozen = model[1].requires_grad_(False)
    total = distinit.torch.GradientSum(dist, model, 5)
    seen = []
    for step in range(4):
        if step == 1:
            frozen[:3].copy_(drawn(2, 3))
        # Each step runs on another stream.
        with on_new_stream(device):
            for leaf in total.leaves(step, stream=""):
                model[0].grad = frozen[:3].clone()
                if step == 2:
                    frozen.data.copy_(drawn(10 + leaf, 100_000), non_blocking=True)
            seen += [model[0].grad.cpu().to(device)]
    assert frozen.cpu().equal(drawn(10, 100_000))
    return seen


def sharded_sum(dist, device):
    """The sum behind FSDP2's gradients. Packing them would need PyTorch's kernels."""
    stream = SumStream(device)
    with stream.summing(stream.input_of(None)):
        total = RoundSum(dist, 5, 33, torch.bfloat16, device, "probe")
    # All ranks leave out the second round.
    for index, leaf in enumerate(range(dist.rank, 5 + dist.rank, dist.size)):
        if index != 1:
            values = drawn(leaf, (dist.size, 33), torch.bfloat16).to(device, non_blocking=True)
            with stream.summing(stream.input_of(values if leaf < 5 else None)):
                total.add(index, values if leaf < 5 else None)
    with stream.summing(stream.input_of(None)):
        shard = total.finish(-(-5 // dist.size))
    # PyTorch may now reuse the memory of the earlier inputs.
    values.copy_(torch.zeros(values.shape, dtype=values.dtype), non_blocking=True)
    with on_new_stream(device):
        stream.join()
        result = shard.cpu()
    return result.to(device)


def values(dist):
    return compared_with_cpu(
        dist,
        lambda device: [
            *collectives(dist, device),
            sharded_sum(dist, device),
            *gradients(dist, device, True),
            *gradients(dist, device, False),
            *written_state(dist, device),
            *late_writes(dist, device),
        ],
    )


def unasked(dist):
    """Calls that do not name the device, and so may go through the host."""

    def results(device):
        shared = drawn(dist.rank, 5).to(device)
        distinit.broadcast(dist, shared)
        return [shared, *gradients(dist, device, True), *written_state(dist, device)]

    return compared_with_cpu(dist, results)


def adapters(dist):
    """The back end of torch.distributed and Horovod's API, where they need no kernel."""
    distinit.torch.init_process_group(dist, "distinit")
    hvd.init()
    c10d = torch.distributed

    def results(device):
        def own(seed, rows=2 * dist.size):
            return drawn(10 * dist.rank + seed, (rows, 3)).to(device)

        total, whole, shard, dealt = own(0), own(1, 2 * dist.size**2), own(2, 2), own(3)
        future = c10d.all_reduce(total, async_op=True).get_future()
        gathering = c10d.all_gather_single(whole, own(4), async_op=True)
        c10d.reduce_scatter_single(shard, own(5))
        c10d.all_to_all_single(dealt, own(6))
        gathering.wait()
        names = sorted("ab", reverse=dist.rank % 2 == 1)
        handles = {
            name: hvd.allreduce_async_(own(ord(name)), name=name, op=hvd.Sum) for name in names
        }
        by_horovod = [hvd.synchronize(handles[name]) for name in "ab"]
        by_horovod += [hvd.allgather(own(7, dist.rank)), hvd.broadcast(own(8), 0)]
        return [*future.wait(), whole, shard, dealt, *by_horovod]

    return compared_with_cpu(dist, results)


def compared_with_cpu(dist, results):
    gpu = distinit.torch.device(dist)
    assert gpu.type == "cuda", "PyTorch has no working CUDA"
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        on_gpu = results(gpu)
        assert all(tensor.device == gpu for tensor in on_gpu)
        got = [distinit.fingerprint([tensor]) for tensor in on_gpu]
    distinit.on_rank_zero(dist, lambda: print("the same on the CPU", file=sys.stderr, flush=True))
    expected = [distinit.fingerprint(tensor) for tensor in results(torch.device("cpu"))]
    differing = [
        index for index, pair in enumerate(zip(got, expected, strict=True)) if len(set(pair)) > 1
    ]
    assert not differing, f"results {differing} differ from the CPU's"
    assert len(set(got)) > len(got) // 3, "the results should differ from each other"
    return f"{len(got)} results have the CPU's bits"


def train(dist):
    """A transformer with BatchNorm learns from an EMA teacher, which each micro-batch updates."""
    device = distinit.torch.device(dist)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    student = torch.nn.Sequential(encoder, torch.nn.BatchNorm1d(16))
    teacher = copy.deepcopy(student).requires_grad_(False)
    model = torch.nn.ModuleList([student, teacher]).to(device)
    model.register_buffer("center", torch.zeros(256, device=device))
    distinit.torch.broadcast_parameters(dist, model)
    optimizer = torch.optim.AdamW(student.parameters())
    total = distinit.torch.GradientSum(dist, model, 5, overlap=True)
    for step in range(4):
        for _ in total.leaves(step):
            for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                old.data.lerp_(new.data, 0.1)
            inputs = torch.randn(2, 16, 256, device=device)
            target = teacher(inputs) - model.center
            model.center = model.center.lerp(target.mean((0, 1)), 0.1)
            (student(inputs) - target).square().mean().backward()
        optimizer.step()
    return f"weights {distinit.fingerprint(model.state_dict())} on {device.type}"


def train_sharded(dist):
    """FSDP2 gathers in bfloat16, and each micro-batch skips other layers."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    device = distinit.torch.device(dist)
    distinit.torch.init_process_group(dist, "gloo")

    class Skipping(torch.nn.ModuleList):
        def forward(self, hidden):
            for layer in self:
                hidden = layer(hidden) if layer is self[0] or torch.rand(()) < 0.7 else hidden
            return hidden.float().square().mean()

    layers = (torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6))
    distinit.torch.broadcast_parameters(dist, model := Skipping(layers))
    mesh = init_device_mesh(device.type, (dist.size,))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    total = distinit.torch.GradientSum(dist, model, 5)
    for step in range(4):
        for _ in total.leaves(step):
            model(torch.randn(2, 16, 256, device=device)).backward()
        distinit.torch.clip_grad_norm_(dist, model.parameters(), 0.1)
        optimizer.step()
    weights = distinit.fingerprint(model.state_dict())
    torch.distributed.destroy_process_group()
    return f"weights {weights} on {device.type}"


def limit(dist):
    device, allowed = distinit.torch.device(dist), dist.gpus[0].memory_limit_bytes
    kept = torch.empty(allowed // 2, dtype=torch.uint8, device=device)
    try:
        torch.empty(2 * len(kept), dtype=torch.uint8, device=device)
    except torch.cuda.OutOfMemoryError:
        return f"PyTorch stops at {allowed >> 20} MiB"
    raise AssertionError("PyTorch took more than gpu_memory_limit")


if __name__ == "__main__":
    context = distinit.init(deterministic=True)
    checks = values, unasked, adapters, train, train_sharded, limit
    report = {check.__name__: check for check in checks}[sys.argv[1]](context)
    if context.rank == 0:
        print(f"{report} (PyTorch {torch.__version__})")
