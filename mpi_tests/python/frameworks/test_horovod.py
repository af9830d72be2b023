"""Horovod's API for PyTorch. Importing PyTorch is slow, so one job tries every operation."""

import re
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "docs/examples/with_horovod.py"


def use_every_operation():
    import copy
    import functools
    import itertools
    import random
    import time
    import warnings

    import pytest
    import torch

    import distinit
    import distinit.horovod.torch as hvd

    with pytest.raises(ValueError, match="init"):
        hvd.rank()
    torch.manual_seed(5)
    outer = hvd.ProcessSet([2, 0])
    assert outer.size() is None
    hvd.init(process_sets=[outer])
    assert torch.initial_seed() == 5
    rank = hvd.rank()
    assert (hvd.size(), hvd.mpi_built(), hvd.gloo_enabled()) == (3, True, False)

    def same(found, expected):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    def parts_of(dtype, shape=(7, 2)):
        draws = [torch.rand(shape, generator=torch.Generator().manual_seed(r)) for r in range(3)]
        return [(1 + 3 * draw).to(dtype) for draw in draws]

    def reference(parts, op, before=1.0, afterwards=1.0):
        dtype, divisor = parts[0].dtype, 3 if op == hvd.Average else 1
        wide = dtype if dtype == torch.float32 else torch.float64
        total = functools.reduce(folds[op], [(part * before).to(dtype).to(wide) for part in parts])
        total = total.to(dtype) if dtype.is_floating_point else total
        return (total * afterwards / divisor).to(dtype)

    folds = {hvd.Sum: torch.add, hvd.Average: torch.add, hvd.Product: torch.mul}
    folds |= {hvd.Min: torch.minimum, hvd.Max: torch.maximum}
    floats = [torch.half, torch.bfloat16, torch.float32, torch.float64]
    dtypes = [*floats, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    for dtype, op, factors in itertools.product(dtypes, folds, [(1.0, 1.0), (0.5, 1.5)]):
        parts = parts_of(dtype)
        own, total = parts[rank], reference(parts, op, *factors)
        options = {"op": op, "prescale_factor": factors[0], "postscale_factor": factors[1]}
        handle = hvd.allreduce_async(own, **options)
        same(hvd.allreduce(own, **options), total)
        same(hvd.synchronize(handle), total)
        assert hvd.poll(handle)
        changed = [own.clone(), own.T.clone().T, own[0, 0].clone()]
        assert hvd.allreduce_(changed[0], **options) is changed[0]
        hvd.grouped_allreduce_(changed[1:], **options)
        same(changed, [total, total, total[0, 0]])
        if op in (hvd.Sum, hvd.Average):
            shard = total.split([3, 2, 2])[rank]
            same(hvd.reducescatter(own, **options), shard)
            same(
                hvd.synchronize(hvd.grouped_reducescatter_async([own] * 2, **options)), [shard] * 2
            )
        same(own, parts_of(dtype)[rank])

    for dtype in [*dtypes, torch.bool]:
        parts = parts_of(dtype)
        own = parts[rank]
        gathered = torch.cat([part[:r] for r, part in enumerate(parts)])
        same(hvd.allgather(own[:rank]), gathered)
        same(hvd.grouped_allgather([own[:rank], own]), [gathered, torch.cat(parts)])
        same(hvd.broadcast(own, 1), parts[1])
        same(hvd.broadcast_(own.clone(), 2), parts[2])
        same(hvd.alltoall(own[:6]), torch.cat([part[:6].chunk(3)[rank] for part in parts]))
        rows, counts = hvd.alltoall(own, torch.tensor([rank, 0, 4], dtype=torch.int32))
        sent = [part.split([r, 0, 4, 3 - r])[rank] for r, part in enumerate(parts)]
        same([rows, counts], [torch.cat(sent), torch.tensor(list(map(len, sent))).int()])
        same(own, parts_of(dtype)[rank])

    parts = parts_of(torch.float32)
    mixed = hvd.grouped_allreduce(
        [parts[rank], torch.tensor(3 * rank)], compression=hvd.Compression.fp16
    )
    same(mixed, [reference([part.half() for part in parts], hvd.Average).float(), torch.tensor(3)])
    assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]
    assert hvd.broadcast_object({"rank": rank}, 2) == {"rank": 2}
    hvd.allreduce_async_(unwaited := torch.tensor(3.0 * rank))
    with torch.inference_mode():
        handle = hvd.allreduce_async(torch.tensor(3.0 * rank))
    hvd.barrier()
    assert unwaited == hvd.synchronize(handle) == 3

    def gradient_of(operation):
        values = torch.ones(3, requires_grad=True)
        result = operation(values)
        result *= rank + 1
        result.sum().backward()
        return values.grad.tolist()

    assert gradient_of(hvd.allreduce) == [2] * 3
    assert gradient_of(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2)) == [12] * 3
    assert gradient_of(lambda x: hvd.allgather(x[:rank])) == [2] * rank + [0] * (3 - rank)
    assert gradient_of(lambda x: hvd.broadcast(x, 1)) == [2 * (rank == 1)] * 3
    assert gradient_of(lambda x: hvd.alltoall(x, [0, 1, 1])[0]) == [2, 3, 0]
    assert gradient_of(hvd.reducescatter) == [1, 2, 3]

    # Each rank submits and waits in an order of its own.
    shuffler = random.Random(rank)
    handles = {}
    for number in shuffler.sample(range(40), 40):
        time.sleep(shuffler.choice([0, 0, 0.002]))
        values = torch.full((number + 1,), float(rank + number))
        handles[number] = hvd.allreduce_async(values, name=f"tensor {number}")
    for number in shuffler.sample(range(40), 40):
        same(hvd.synchronize(handles[number]), torch.full((number + 1,), number + 1.0))
    # Rank 0 has both pending, while the others finish the second before they submit the first.
    one = torch.ones(1)
    early = hvd.allreduce_async(one, name="first") if rank == 0 else None
    if early:
        assert not hvd.poll(early)
        with pytest.raises(ValueError, match="another name"):
            hvd.allreduce_async(one, name="first")
    hvd.allreduce(one, name="second")
    same(hvd.synchronize(early or hvd.allreduce_async(one, name="first")), one)

    pair = hvd.add_process_set([1, 2])
    assert (outer.process_set_id, pair.process_set_id, outer.included()) == (1, 2, rank != 1)
    for process_set, total in (outer, 2), (pair, 3):
        if process_set.included():
            assert hvd.allreduce(torch.tensor(rank), op=hvd.Sum, process_set=process_set) == total
            assert hvd.broadcast(torch.tensor(rank), 2, process_set=process_set) == 2
            assert process_set.rank() == (rank == 2)
    assert hvd.remove_process_set(pair) and not hvd.remove_process_set(hvd.global_process_set)

    odd = rank == 1
    x = torch.zeros(3, 2 + odd)
    for call in [
        lambda: hvd.allreduce(x),
        lambda: hvd.allreduce(torch.zeros((2, 3) if odd else (3, 2)), name="shape"),
        lambda: hvd.allreduce(one.int() if odd else one),
        lambda: hvd.allreduce(one, op=hvd.Sum if odd else None),
        lambda: hvd.allreduce(one, postscale_factor=1 + odd),
        lambda: hvd.allreduce(one) if odd else hvd.barrier(),
        lambda: hvd.grouped_allreduce([one] * (1 + odd)),
        lambda: hvd.allgather(x),
        lambda: hvd.broadcast(x, 0),
        lambda: hvd.broadcast(one, int(odd)),
        lambda: hvd.broadcast_object(1, int(odd)),
        lambda: hvd.alltoall(x),
        lambda: hvd.reducescatter(x),
    ]:
        with pytest.raises(hvd.HorovodInternalError, match=r"(?s)ranks 0, 2: .*rank 1: "):
            call()
    for call in [
        lambda: hvd.allreduce(one, average=True, op=hvd.Sum),
        lambda: hvd.allreduce(one.bool()),
        lambda: hvd.allreduce(1.0),
        lambda: hvd.allreduce(one, process_set=pair),
        lambda: hvd.broadcast(one, 3),
        lambda: hvd.alltoall(one),
        lambda: hvd.alltoall(one, [1, 1, 1]),
        lambda: hvd.reducescatter(one[0]),
        lambda: hvd.add_process_set([0, 2]),
        lambda: hvd.add_process_set([0, 3]),
        lambda: hvd.add_process_set([rank]),
    ]:
        with pytest.raises(ValueError, match=f"rank {rank}"):
            call()
    for feature, call in {
        "Adasum": lambda: hvd.allreduce(one, op=hvd.Adasum),
        "join": hvd.join,
        "elastic": lambda: hvd.elastic.run,
        "sparse": lambda: hvd.allreduce(one.to_sparse()),
        "timeline": lambda: hvd.start_timeline("file"),
    }.items():
        with pytest.raises(NotImplementedError, match=feature):
            call()

    # Training matches one process that sees all samples.
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), hvd.SyncBatchNorm(5), torch.nn.Linear(5, 1))
    plain = torch.optim.Adam(model.parameters(), lr=0.01 * (1 + rank), eps=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        plain, lambda step: 0.01 / plain.defaults["lr"] / (1 + step)
    )
    if rank == 0:
        model[0](torch.ones(4)).sum().backward()
        plain.step()
    optimizer = hvd.DistributedOptimizer(
        plain, model.named_parameters(), backward_passes_per_step=2
    )
    assert isinstance(optimizer, torch.optim.Adam)
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    serial = torch.nn.Sequential(
        torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 1)
    )
    serial.load_state_dict(model.state_dict())
    serial_optimizer = torch.optim.Adam(serial.parameters())
    serial_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for step in range(3):
        optimizer.zero_grad()
        serial.zero_grad()
        for batch in torch.randn(2, 7, 4, generator=torch.Generator().manual_seed(step)):
            model(batch.split([2, 0, 5])[rank]).square().sum().backward()
            (serial(batch).square().sum() / 3).backward()
        optimizer.synchronize()
        for either in model, serial:
            torch.nn.utils.clip_grad_norm_(either.parameters(), 1)
        with optimizer.skip_synchronize():
            optimizer.step()
        serial_optimizer.step()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            schedule.step()
        serial_optimizer.param_groups[0]["lr"] = 0.01 / (2 + step)
    torch.testing.assert_close(model.state_dict(), serial.state_dict())

    used, unused, frozen = (
        torch.nn.Parameter(torch.zeros(1), trained) for trained in (True, True, False)
    )
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([used, frozen], lr=1), op=hvd.Sum)
    optimizer.add_param_group({"params": [unused]})
    frozen.requires_grad_()
    (used + frozen + unused if odd else used + frozen).backward()
    with pytest.raises(AssertionError, match="zero_grad"):
        optimizer.zero_grad()
    if odd:
        used.grad.data.mul_(5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step()
    assert [item.category for item in caught] == [distinit.DistinitWarning] * (rank == 0)
    assert (used.item(), frozen.item(), unused.item()) == (-7, -3, -1)
    optimizer.zero_grad()
    optimizer.step(lambda: (rank * used).backward())
    assert used.item() == -10
    used.backward()
    with pytest.raises(AssertionError, match="backward_passes_per_step"):
        used.backward()

    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)

    point = torch.nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.LBFGS([point], line_search_fn="strong_wolfe"))

    def distance():
        optimizer.zero_grad()
        (loss := (point - rank).pow(4).sum()).backward()
        return loss

    optimizer.step(distance)
    assert hvd.allgather(point.data).unique().tolist() == [pytest.approx(1, abs=1e-3)]
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam([point := torch.nn.Parameter(one.clone())], fused=True)
    )
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(point).backward()
    with pytest.raises(ValueError, match="GradScaler"):
        scaler.step(optimizer)

    hvd.shutdown()
    assert not hvd.is_initialized()
    hvd.init()
    total = hvd.allreduce(one, op=hvd.Sum).item()
    # Rank 0 ends without waiting for this.
    last = hvd.allreduce_async(one)
    return total, hvd.is_homogeneous(), rank == 0 or hvd.synchronize(last).item() == 1


@pytest.mark.parametrize("layout", ["3", pytest.param("1+2", marks=pytest.mark.slow)])
def test_operations_match_a_serial_reference_and_refuse_mismatches(job, layout):
    outcome = job(layout, use_every_operation)
    assert outcome.results == [[3, layout == "3", True]] * 3
    assert "distinit:" not in outcome.err


def go_wrong(fault):
    import sys

    import torch

    import distinit.horovod.torch as hvd

    hvd.init()
    if hvd.rank() == 1:
        {"exit": sys.exit, "raise": lambda: 1 / 0}.get(fault, lambda: None)()
    hvd.allreduce(torch.ones(1), name=f"loss {hvd.rank()}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exit", "it had submitted allreduce 'loss 0'"),
        ("raise", "ZeroDivisionError"),
        ("names", "timed out: allreduce 'loss 0' has waited 4 s for rank 1"),
    ],
)
def test_an_operation_that_a_rank_never_submits_is_named(job, fault, message):
    variables = {"DISTINIT_COLLECTIVE_TIMEOUT": 4}
    outcome = job("2", go_wrong, fault, variables=variables, status=None, timeout=90)
    assert message in outcome.err
    assert "rank 1" in outcome.err


def use_communicators(thread_level):
    import mpi4py
    import torch

    mpi4py.rc.thread_level = thread_level
    from mpi4py import MPI

    import distinit.horovod.torch as hvd

    halves = hvd.ProcessSet(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank // 2))
    hvd.init([2, 1, 0], process_sets=[halves])
    first, second = hvd.global_process_set, halves
    handles = {
        process_set: hvd.allgather_async(torch.tensor([hvd.rank()]), process_set=process_set)
        for process_set in ([first, second] if hvd.rank() else [second, first])
    }
    results = {process_set: hvd.synchronize(one).tolist() for process_set, one in handles.items()}

    return results[first], results[second], halves.process_set_id, hvd.mpi_threads_supported()


@pytest.mark.slow
@pytest.mark.parametrize("level", ["multiple", "funneled"])
def test_process_sets_come_from_communicators_at_any_thread_level(job, level):
    has_threads = level == "multiple"
    assert job("3", use_communicators, level).results == [
        [[0, 1, 2], ranks, number, has_threads] for ranks, number in [([1, 2], 2)] * 2 + [([0], 1)]
    ]


def find_gpus():
    import os

    import distinit.horovod._basics as hvd
    from distinit import init

    hvd.init()
    return hvd.local_rank(), init().gpus[0].ordinal, os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.slow
def test_the_local_rank_is_the_device_or_a_warning_says_so(job, build):
    mocks = build / "mpi_tests/mocks"
    variables = {
        "LD_LIBRARY_PATH": f"{mocks}/nvml:{mocks}/cuda",
        "CUDA_VISIBLE_DEVICES": "3,1,2",
    }
    outcome = job("2", find_gpus, variables=variables)
    assert outcome.results == [[0, 0, "3,1,2"], [1, 1, "3,1,2"]]
    assert "local_rank" not in outcome.err
    outcome = job("2", find_gpus, variables=variables | {"DISTINIT_GPUS": "1,2"})
    assert "GPU is device 2, and not hvd.local_rank(), which is 1" in outcome.err


@pytest.mark.slow
def test_a_script_gives_one_model_on_any_hosts(launch):
    def train(layout):
        outcome = launch(layout, sys.executable, EXAMPLE)
        first, *_, last = map(float, re.findall(r"loss ([\d.]+)", outcome.out))
        assert last < 0.8 * first
        [weights] = set(re.findall(r"weights (\w{32})", outcome.out))
        return weights

    assert train("3") == train("1+2") != train("2")
