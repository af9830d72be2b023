"""In a loop of the user's own, a result that is known to be wrong is an error."""

import pytest


def make_each_mistake():
    """For each mistake: its error, or "trained". Like many scripts, it filters warnings out."""
    import concurrent.futures
    import functools
    import itertools
    import random
    import warnings

    import torch
    import torch.distributed as c10d
    import torch.distributed._functional_collectives as functional
    from torch import nn
    from torch.distributed import all_reduce
    from torch.utils.data import DataLoader

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    distinit.torch.init_process_group(dist)
    if dist.options.get("strict") != "off":
        warnings.filterwarnings("ignore")
    numbers = itertools.count()

    def train(model=None, *, steps=None, body=lambda: None, between=lambda: None, leaves=4):
        model = model or nn.Linear(2, 2)
        gradients = distinit.torch.GradientSum(dist, model, leaves)
        for step in steps or itertools.islice(numbers, 2):
            for _ in gradients.leaves(step):
                body()
                sum(tensor.sum() for tensor in model.parameters()).backward()
            between()

    def load(loader, micro_batches=4, state=None):
        steps = distinit.torch.StepLoader(dist, loader, micro_batches)
        if state:
            steps.load_state_dict(state)
        next(iter(steps))
        return steps.state_dict()

    def with_switch(owner, name, value):
        before = getattr(owner, name)
        setattr(owner, name, value)
        try:
            train()
        finally:
            setattr(owner, name, before)

    def with_call(setter, value, usual):
        setter(value)
        try:
            train()
        finally:
            setter(usual)

    def last_value_differs():
        model = nn.Linear(2, 2)
        train(model, between=lambda: model.weight.data[1, 1].add_(dist.rank * 1e-6))

    def buffer_differs():
        model = nn.Linear(2, 2)
        model.register_buffer("scale", torch.tensor(dist.rank))
        train(model)

    def late_write_to_a_large_weight(name):
        model, calls = nn.Sequential(nn.Linear(900, 900), nn.Linear(900, 900)), itertools.count()
        first_step = 4 // dist.size
        train(model, body=lambda: model.get_parameter(name).data.add_(next(calls) >= first_step))

    def caches_of_their_own():
        model = nn.Linear(2, 2)
        model.register_buffer("cache", torch.ones(dist.rank + 1), persistent=False)
        model.register_buffer("lazy", torch.ones(2) if dist.rank == 0 else None, persistent=False)
        train(model)

    def loader_again(next_epoch):
        gradients = distinit.torch.GradientSum(dist, nn.Linear(1, 1), 2)
        for epoch in (0, next_epoch):
            steps = distinit.torch.StepLoader(dist, DataLoader(range(4)), 2, seed=next_epoch)
            steps.set_epoch(epoch)
            for step in steps:
                list(gradients.micro_batches(step))

    def short_step():
        """The rank without a micro-batch learns of the error from the other."""
        gradients = distinit.torch.GradientSum(dist, nn.Linear(1, 1), dist.size)
        [step] = distinit.torch.StepLoader(dist, DataLoader([1]), dist.size)
        message = None
        for _ in gradients.micro_batches(step, stream=""):
            try:
                all_reduce(torch.ones(1))
            except distinit.Error as error:
                message = str(error)
        if message := distinit.broadcast_object(dist, message):
            raise distinit.Error(message)

    def reduce_functionally(group):
        train(body=lambda: functional.all_reduce(torch.ones(1), "sum", group).tolist())

    def reduce_on_another_thread():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            reduce = functools.partial(all_reduce, torch.ones(1), group=c10d.new_group())
            train(body=lambda: pool.submit(reduce).result(), leaves=2 * dist.size)

    def sparse_adam():
        model = nn.Embedding(2, 2, sparse=True)
        train(model, between=torch.optim.SparseAdam(model.parameters()).step)

    class Unseeded(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (random.Random().random() for _ in range(8))

    class OneShot(torch.utils.data.IterableDataset):
        def __init__(self):
            self.samples = (number for number in range(8))

        def __iter__(self):
            return self.samples

    counter = itertools.count()
    mistakes = {
        "a later value of a weight differs": last_value_differs,
        "a buffer differs": buffer_differs,
        "no broadcast": lambda: train(
            nn.Linear(2, 2).apply(lambda own: own.bias.data.add_(dist.rank))
        ),
        "thread counts differ": lambda: with_call(torch.set_num_threads, 1 + dist.rank, 1),
        "a step is used again": lambda: train(steps=[100, 102, 100]),
        "a leaf is seeded again": lambda: [distinit.torch.seed_leaf(dist, 200, 1) for _ in "ab"],
        "an epoch is used again": lambda: loader_again(0),
        "benchmark": lambda: with_switch(torch.backends.cudnn, "benchmark", True),
        "any algorithm": lambda: with_call(torch.use_deterministic_algorithms, False, True),
        "tf32": lambda: with_call(torch.set_float32_matmul_precision, "high", "highest"),
        "tf32 in cuDNN": lambda: with_switch(torch.backends.cudnn, "allow_tf32", True),
        "DDP": lambda: train(nn.parallel.DistributedDataParallel(nn.Linear(2, 2))),
        "SyncBatchNorm": lambda: train(nn.SyncBatchNorm(2)),
        "PyTorch's collective": lambda: train(body=lambda: all_reduce(torch.ones(1))),
        "a functional collective": lambda: reduce_functionally(c10d.group.WORLD),
        "the same in a new group": lambda: reduce_functionally(c10d.new_group()),
        "our collective": lambda: train(body=lambda: distinit.exact_sum(dist, 1)),
        "data with state": lambda: load(DataLoader(range(8), collate_fn=lambda _: next(counter))),
        "data differs": lambda: load(DataLoader(torch.arange(8) + dist.rank)),
        "other count": lambda: load(DataLoader(range(16)), 2, load(DataLoader(range(16)))),
        "other batch size": lambda: load(DataLoader(range(16), 2), 4, load(DataLoader(range(16)))),
        "healthy: another thread's collective": reduce_on_another_thread,
        "healthy: caches": caches_of_their_own,
        "healthy: a new loader in each epoch": lambda: loader_again(1),
        "healthy: a stream that can be read once": lambda: load(DataLoader(OneShot())),
        "healthy: one micro-batch a rank": lambda: train(
            body=lambda: all_reduce(torch.ones(1)), leaves=dist.size
        ),
    }
    if dist.options.get("strict") != "off":
        mistakes["SparseAdam"] = sparse_adam
        mistakes["a stream does not repeat"] = lambda: load(DataLoader(Unseeded()))
        mistakes["a collective in a short step"] = short_step
        mistakes["a late write"] = lambda: late_write_to_a_large_weight("0.weight")
        mistakes["a late write at the end"] = lambda: late_write_to_a_large_weight("1.weight")
    results = {}
    for name, mistake in mistakes.items():
        try:
            mistake()
            results[name] = "trained"
        except distinit.Error as error:
            results[name] = str(error)
    torch.distributed.destroy_process_group()
    return results


ON_ANY_LAYOUT = {
    "a step is used again": ["step 100", "stream="],
    "a leaf is seeded again": ["step 200", "stream="],
    "an epoch is used again": ["step 0", "stream="],
    "benchmark": ["cudnn.benchmark"],
    "any algorithm": ["use_deterministic_algorithms(False)"],
    "tf32": ["tf32=True"],
    "tf32 in cuDNN": ["tf32=True"],
    "DDP": ["DistributedDataParallel", "pass the module that it wraps"],
    "SyncBatchNorm": ["SyncBatchNorm", "Start 4 ranks"],
    "PyTorch's collective": ["allreduce", "Start 4 ranks", "gpu_overflow=share"],
    "a functional collective": ["functional", "Start 4 ranks"],
    "the same in a new group": ["functional", "Start 4 ranks"],
    "SparseAdam": ["SparseAdam", "sparse=False"],
    "our collective": ["exact_sum", "Start 4 ranks"],
    "data with state": ["different values"],
    "other count": ["micro_batches=4, not 2"],
    "other batch size": ["other samples"],
    "a stream does not repeat": ["different"],
    "a late write": ["'0.weight'", "cannot be undone"],
    "a late write at the end": ["'1.weight'", "cannot be undone"],
}
ON_SEVERAL_RANKS = {
    "a later value of a weight differs": ["rank 1", "'weight'", "broadcast_parameters"],
    "a buffer differs": ["rank 1", "buffer 'scale'"],
    "no broadcast": ["rank 1", "'bias'", "broadcast_parameters"],
    "thread counts differ": ["1 intra-op thread;", "2 intra-op threads;"],
    "data differs": ["ranks 0 and 1"],
    "a collective in a short step": ["step 0 is short"],
}


@pytest.fixture(scope="module")
def outcomes(job):
    return {ranks: job(ranks, make_each_mistake).results for ranks in (1, 2)}


@pytest.mark.parametrize(("mistake", "facts"), (ON_ANY_LAYOUT | ON_SEVERAL_RANKS).items())
def test_a_mistake_is_an_error_on_every_rank(outcomes, mistake, facts):
    for results in outcomes[2] + (outcomes[1] if mistake in ON_ANY_LAYOUT else []):
        assert [fact for fact in facts if fact not in results[mistake]] == [], results[mistake]


def test_a_healthy_job_is_not_refused(outcomes):
    for results in outcomes[1] + outcomes[2]:
        healthy = [result for name, result in results.items() if name.startswith("healthy")]
        assert healthy == ["trained"] * 5
    assert {outcomes[1][0][mistake] for mistake in ON_SEVERAL_RANKS} == {"trained"}


def test_with_strict_off_each_mistake_only_warns(job):
    outcome = job(2, make_each_mistake, variables={"DISTINIT_STRICT": "off"})
    assert {result for results in outcome.results for result in results.values()} == {"trained"}
    for fact in ("'weight'", "step 100", "cudnn.benchmark", "tf32=True", "2 intra-op threads"):
        assert fact in outcome.err


def train_one_step():
    import torch

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True)
    list(distinit.torch.GradientSum(dist, torch.nn.Module(), 1).leaves(0))


def test_a_random_hash_seed_that_could_not_be_fixed_is_refused(job):
    outcome = job(None, train_one_step, variables={"PYTHONHASHSEED": "random"}, status=None)
    assert "distinit.Error" in outcome.err or "_errors.Error" in outcome.err
    assert "PYTHONHASHSEED=0" in outcome.err


def negate_a_gradient_under_horovod():
    import time

    import torch

    import distinit.horovod.torch as hvd

    hvd.init()
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)
    (weight * torch.tensor([1.0, 2])).sum().backward()
    time.sleep(0.5)  # The first reduction has read the gradient by then.
    weight.grad.neg_()
    optimizer.step()
    return weight.tolist()


def test_horovods_optimizer_notices_a_change_that_keeps_the_norm(job):
    assert job(2, negate_a_gradient_under_horovod).results == [[2, 4]] * 2
