"""The `torch.distributed` back end. Importing PyTorch is slow, so one job tries every operation."""

import pytest


def use_every_operation():
    import datetime
    import functools
    import inspect
    import itertools
    import operator
    import os
    import time

    import pytest
    import torch
    import torch.distributed as c10d
    from torch.distributed import ReduceOp

    import distinit.torch

    torch.manual_seed(5)
    c10d.init_process_group("distinit")
    assert torch.initial_seed() == 5
    rank, size = c10d.get_rank(), c10d.get_world_size()
    assert (c10d.get_backend(), os.environ["RANK"], size) == ("distinit", str(rank), 3)

    def same(found, expected):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    def parts_of(dtype, shape=(6, 2)):
        draws = [torch.randn(shape, generator=torch.Generator().manual_seed(r)) for r in range(3)]
        return [
            (4 * draw).to(torch.int64 if dtype in integers else dtype).to(dtype) for draw in draws
        ]

    def reference(parts, op):
        dtype = parts[0].dtype
        wide = [part.float() if dtype in (torch.half, torch.bfloat16) else part for part in parts]
        total = functools.reduce(folds[op], wide)
        if op == "AVG" and dtype in integers:
            return total.div(3, rounding_mode="trunc")
        if op == "AVG":
            return (total / 3).half() if dtype == torch.half else total.to(dtype) / 3
        return total.to(dtype)

    floats = [torch.half, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    folds = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul}
    folds |= {"MIN": torch.minimum, "MAX": torch.maximum}
    bitwise = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
    cases = [*itertools.product(floats + integers, folds), *itertools.product(integers, bitwise)]
    cases += [(torch.bool, "MAX"), (torch.bool, "BAND"), (torch.complex64, "SUM")]
    folds |= bitwise
    for (dtype, name), shape in itertools.product(cases, [(6, 2), (3000, 3)]):
        parts, op = parts_of(dtype, shape), getattr(ReduceOp, name)
        total, own = reference(parts, name), parts[rank]
        reduced, on_root, shard = own.clone(), own.clone(), torch.empty_like(own.chunk(3)[0])
        works = [c10d.all_reduce(reduced, op, async_op=True)]
        if not dtype.is_complex:
            works.append(c10d.reduce(on_root, 1, op, async_op=True))
            works.append(c10d.reduce_scatter_single(shard, own, op, async_op=True))
        for work in reversed(works):
            work.wait()
        same(reduced, total)
        same(own, parts_of(dtype, shape)[rank])
        if not dtype.is_complex:
            same(on_root, total if rank == 1 else own)
            same(shard, total.chunk(3)[rank])

    for dtype in [*floats, *integers, torch.bool, torch.complex64]:
        parts = parts_of(dtype)
        own = parts[rank]

        def blank(rows=6, dtype=dtype):
            """Transposed, so that it is written through a copy."""
            return torch.zeros(2, rows, dtype=dtype).T

        shared = own.clone()
        c10d.broadcast(shared, 2)
        same(shared, parts[2])
        c10d.all_gather(each := [blank(r) for r in range(3)], own[:rank])
        same(each, [part[:r] for r, part in enumerate(parts)])
        whole = torch.cat([own] * 3)
        c10d.all_gather_single(whole, whole.chunk(3)[rank])
        same(whole, torch.cat(parts))
        c10d.gather(own, each := [blank() for _ in range(3)] if rank == 1 else None, 1)
        same(each, parts if rank == 1 else None)
        c10d.scatter(one := blank(), parts if rank == 2 else None, 2)
        same(one, own)
        c10d.all_to_all_single(one := blank(), own)
        same(one, torch.cat([part.chunk(3)[rank] for part in parts]))
        uneven = [part.split([1, 5, 0])[rank] for part in parts]
        rows = len(uneven[0])
        c10d.all_to_all_single(one := blank(3 * rows), own, [rows] * 3, [1, 5, 0])
        same(one, torch.cat(uneven))
        c10d.all_to_all(each := [blank(rows) for _ in range(3)], list(own.split([1, 5, 0])))
        same(each, uneven)
        ring = [
            c10d.P2POp(c10d.isend, own, (rank + 1) % 3),
            c10d.P2POp(c10d.irecv, one := blank(), (rank - 1) % 3),
        ]
        for work in c10d.batch_isend_irecv(ring):
            work.wait()
        same(one, parts[rank - 1])

    parts = parts_of(torch.float32)
    c10d.reduce_scatter(one := torch.empty(rank + 1, 2), list(parts[rank].split([1, 2, 3])))
    same(one, reference(parts, "SUM").split([1, 2, 3])[rank])
    c10d.all_reduce(one := parts[rank].clone(), c10d._make_nccl_premul_sum(0.5))
    same(one, reference(parts, "SUM") / 2)
    c10d.all_reduce(one := torch.tensor(60000.0).half(), ReduceOp.AVG)
    assert one == 60000
    with torch.inference_mode():
        future = c10d.all_reduce(torch.ones(2), ReduceOp.AVG, async_op=True).get_future()
    nested = future.then(
        lambda done: c10d.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    )
    same([future.wait(), nested.wait()], [[torch.ones(2)], [torch.tensor([3.0])]])

    # A callback's collective comes first on all ranks, although only rank 0's future has ended.
    time.sleep(0.2 * (rank == 0))
    future = operator.methodcaller("get_future")(c10d.all_reduce(torch.ones(1), async_op=True))
    if rank == 0:
        future.wait()
    in_callback, afterwards = torch.ones(1), torch.zeros(1)
    nested = future.then(lambda _: c10d.all_reduce(in_callback))
    c10d.all_reduce(afterwards)
    nested.wait()
    assert (in_callback, afterwards) == (3, 0)

    c10d.all_reduce(one := torch.tensor([3.0 * rank]), ReduceOp.AVG, async_op=True)
    c10d.barrier()
    assert one == 3

    c10d.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * r} for r in range(3)]
    c10d.broadcast_object_list(objects := [rank, "a" * rank], 2)
    assert objects == [2, "aa"]
    c10d.scatter_object_list(objects := [None], ["a", "bb", 3], 0)
    assert objects == [["a", "bb", 3][rank]]
    c10d.gather_object(rank, objects := [None] * 3 if rank == 0 else None)
    assert objects == ([0, 1, 2] if rank == 0 else None)

    c10d.new_group(timeout=datetime.timedelta(hours=2))
    c10d.new_group(timeout=datetime.timedelta(seconds=1))
    assert distinit.init().options["collective_timeout"] == "7200s"

    outer = c10d.new_group([0, 2])
    if rank != 1:
        c10d.broadcast(one := torch.tensor(rank), 2, outer)
        assert one == 2
    if rank != 0:
        pair = c10d.new_group([1, 2], use_local_synchronization=True)
        c10d.all_reduce(one := torch.tensor(rank), group=pair)
        assert one == 3
        c10d.destroy_process_group(pair)
    c10d.monitored_barrier()

    odd = rank == 1
    x, rows = torch.zeros(6 + 3 * odd), torch.zeros(2 + odd)
    mismatches = [
        lambda: c10d.all_reduce(x),
        lambda: c10d.all_reduce(torch.zeros(2, dtype=torch.int32 if odd else torch.float32)),
        lambda: c10d.all_reduce(torch.zeros(2), ReduceOp.AVG if odd else ReduceOp.SUM),
        lambda: c10d.all_reduce(x[:1]) if odd else c10d.barrier(),
        lambda: c10d.all_reduce(x, async_op=True).get_future().wait(),
        lambda: c10d.all_reduce(x[:1].to_sparse() if odd else x[:1]),
        lambda: c10d.reduce(x[:1], int(odd)),
        lambda: c10d.broadcast(x, 0),
        lambda: c10d.broadcast(x[:1], int(odd)),
        lambda: c10d.all_gather_single(x, rows),
        lambda: c10d.all_gather_single(x, rows[:2]),
        lambda: c10d.all_gather([rows.clone() for _ in range(3)], rows),
        lambda: c10d.reduce_scatter_single(rows, x),
        lambda: c10d.gather(rows, list(x.chunk(3)) if rank == 0 else None, 0),
        lambda: c10d.scatter(rows, list(x.chunk(3)) if rank == 0 else None, 0),
        lambda: c10d.all_to_all_single(x.clone(), x),
        lambda: c10d.all_to_all_single(x[:6].clone(), x[:6], [1, 2, 3], [2, 2, 2]),
    ]
    for call in mismatches:
        with pytest.raises(RuntimeError, match=r"rank"):
            call()
    if rank < 2:
        with pytest.raises(distinit.Error, match="tag 7"):
            c10d.recv(x[:1], 0, tag=7) if odd else c10d.send(x[:1], 1)
    with pytest.raises(distinit.Error, match="any source"):
        c10d.recv(x)

    first_line = inspect.currentframe().f_lineno + 2
    calls = [
        lambda: c10d.barrier(),
        lambda: c10d.all_gather_object([None] * 3, 0),
        lambda: c10d.all_reduce(torch.ones(1)),
    ]
    with pytest.raises(distinit.Error) as mismatch:
        calls[rank]()
    for each in range(3):
        mismatch.match(rf"rank {each} .* at script.py:{first_line + each} from script.py")

    c10d.destroy_process_group()
    distinit.torch.init_process_group(distinit.init(), backend="distinit")
    c10d.all_reduce(one := torch.tensor(1))
    return one.item()


@pytest.mark.parametrize("layout", ["3", pytest.param("1+2", marks=pytest.mark.slow)])
def test_operations_match_a_serial_reference_and_refuse_mismatches(job, layout):
    outcome = job(layout, use_every_operation)
    assert outcome.results == [3, 3, 3]
    assert "distinit:" not in outcome.err


def train():
    import torch
    import torch.distributed as c10d
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import parallel
    from torch.nn.parallel import DistributedDataParallel

    import distinit.torch

    dist = distinit.init(seed=1, intra_op_threads=1)
    distinit.torch.init_process_group(dist, "distinit")
    gloo = c10d.new_group(backend="gloo")

    def in_ddp(bucket_mib, hook=None, state=None, group=None):
        def wrap(model):
            ddp = DistributedDataParallel(model, bucket_cap_mb=bucket_mib, process_group=group)
            if hook:
                ddp.register_comm_hook(state, hook)
            return ddp

        return wrap

    def in_fsdp(shape, names=None):
        def wrap(model):
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
            for layer in (*model[::2], model):
                fully_shard(layer, mesh=mesh)
            return model

        return wrap

    def in_columns_and_rows(model):
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        return parallel.parallelize_module(model, init_device_mesh("cpu", (dist.size,)), plan)

    def run(wrap, optimizer=torch.optim.SGD, *, is_data_parallel=True):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(48, 48) if i % 2 == 0 else torch.nn.Tanh() for i in range(5)]
        model = wrap(torch.nn.Sequential(*layers))
        optimizer = optimizer(model.parameters(), lr=0.1)
        for step in range(8):
            batches = torch.randn(dist.size, 4, 48, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            model(batches[dist.rank] if is_data_parallel else batches).square().mean().backward()
            optimizer.step()
        whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
        return torch.cat([tensor.detach().flatten() for tensor in whole])

    def zero(parameters, lr):
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=lr)

    weights = {
        "ddp": run(in_ddp(25)),
        "small buckets": run(in_ddp(0.005)),
        "hook": run(in_ddp(0.005, default_hooks.allreduce_hook)),
        "zero": run(in_ddp(25), zero),
        "fsdp": run(in_fsdp((dist.size,))),
        "hybrid": run(in_fsdp((dist.size, 1), ("replicas", "shards"))),
        "tensor": run(in_columns_and_rows, is_data_parallel=False),
        "gloo": run(in_ddp(25, group=gloo)),
        "gloo, small buckets": run(in_ddp(0.005, group=gloo)),
    }
    alone = run(lambda model: model, is_data_parallel=False)
    for found in weights.values():
        torch.testing.assert_close(found, alone)
    # This hook's callbacks start collectives of their own.
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    weights["low rank"] = run(in_ddp(0.005, powerSGD_hook.powerSGD_hook, state))
    c10d.destroy_process_group()
    return {name: distinit.fingerprint(found) for name, found in weights.items()}


@pytest.fixture(scope="module")
def trained_on_one_host(job):
    return job("3", train).results


def test_ddp_and_fsdp2_train_the_serial_model_and_buckets_change_no_bit(trained_on_one_host):
    weights, *others = trained_on_one_host
    assert others == [weights] * 2
    assert weights["ddp"] == weights["small buckets"] == weights["zero"]
    assert weights["gloo"] != weights["gloo, small buckets"]


@pytest.mark.slow
def test_hosts_change_no_bit_of_the_models(job, trained_on_one_host):
    assert job("1+2", train).results == trained_on_one_host


def save_in_the_background(imports_first):
    import importlib

    import torch
    import torch.distributed as c10d

    import distinit.torch  # noqa: F401

    if imports_first:
        importlib.import_module("torch.distributed.checkpoint")
    c10d.init_process_group("distinit")
    from torch.distributed.checkpoint import async_save, load

    own = f"rank {c10d.get_rank()}"
    saves = [async_save({own: torch.tensor(step)}, checkpoint_id=f"{step}") for step in (0, 1)]
    while True:
        # Training's collectives go on until the saves have ended on all ranks.
        unfinished = torch.tensor(sum(not save.done() for save in saves))
        c10d.all_reduce(unfinished)
        if unfinished == 0:
            break
    for save in saves:
        save.result()
    states = [{own: torch.tensor(-1)} for _ in saves]
    for step, state in enumerate(states):
        load(state, checkpoint_id=f"{step}")
    return [state[own].item() for state in states]


@pytest.mark.parametrize("imports_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_asynchronous_checkpoint_runs_beside_training(job, imports_first):
    assert job(2, save_in_the_background, imports_first, timeout=300).results == [[0, 1]] * 2


def go_wrong_in_ddp(fault):
    import sys
    import time

    import torch

    import distinit.torch

    dist = distinit.init(seed=1, collective_timeout=6)
    distinit.torch.init_process_group(dist, "distinit")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if dist.rank == 1:
        {"exit": sys.exit, "sleep": lambda: time.sleep(100), "raise": lambda: 1 / 0}.get(
            fault, torch.distributed.barrier
        )()
    loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exit", "exited"),
        ("sleep", "timed out"),
        ("raise", "ZeroDivisionError"),
        ("call", "barrier"),
    ],
)
def test_a_fault_during_ddps_backward_pass_names_the_rank(job, fault, message):
    outcome = job("2", go_wrong_in_ddp, fault, status=None, timeout=90)
    assert message in outcome.err
    assert "rank 1" in outcome.err
