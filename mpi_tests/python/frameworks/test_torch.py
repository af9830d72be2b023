"""Against real PyTorch. Importing it is slow, so each job checks several things."""

import random

import numpy as np
import pytest
import torch

import distinit
import distinit.torch


@pytest.mark.parametrize("is_first", [True, False])
def test_pytorch_gets_the_plan_whenever_it_is_imported(job, is_first):
    def rank(is_first):
        import sys

        if is_first:
            import torch
        import distinit

        options = {"seed": 2**40, "deterministic": True, "intra_op_threads": 3}
        dist = distinit.init(**options, inter_op_threads=5)
        assert ("torch" in sys.modules) == is_first
        import torch

        first = torch.rand(1).item()
        assert distinit.init(**options) is dist
        assert torch.rand(1).item() != first
        assert (torch.get_num_threads(), torch.get_num_interop_threads()) == (3, 5)
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.backends.cudnn.allow_tf32
        assert not {"tensorflow", "keras", "lightning", "mpi4py"} & set(sys.modules)
        return [torch.initial_seed(), first]

    outcome = job(2, rank, is_first)
    expected = [torch.rand(1, generator=torch.manual_seed(2**40 + r)).item() for r in range(2)]
    assert outcome.results == [[2**40, expected[0]], [2**40 + 1, expected[1]]]
    assert "Warning" not in outcome.err


def train(workers):
    import random

    import numpy as np
    import torch

    import distinit

    dist = distinit.init(seed=5, deterministic=True)

    class Augmented:
        def __len__(self):
            return 23

        def __getitem__(self, index):
            return torch.rand(2, 4, 4) + index / 23 + random.random() + np.random.rand()

    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 3), torch.nn.Dropout(), torch.nn.Flatten(), torch.nn.Linear(12, 1)
    ).to(memory_format=torch.channels_last)
    model.scale = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    model.sometimes = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
    distinit.torch.broadcast_parameters(dist, model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    # The third step of an epoch has 3 samples for 5 leaves.
    sampler = distinit.Sampler(dist, 23, batch_size=10, leaves=5)
    loader = torch.utils.data.DataLoader(
        distinit.torch.SeededDataset(dist, Augmented()),
        batch_sampler=distinit.torch.BatchSampler(dist, sampler, 5),
        num_workers=workers,
    )
    gradients = distinit.torch.GradientSum(dist, model, sampler)
    batches, count = iter(loader), 0
    for step in range(5):
        for leaf in gradients.leaves(step):
            loss = (model(next(batches)) * model.scale).square().sum()
            (loss * model.sometimes if leaf == 1 else loss).backward()
            count += 1
        optimizer.step()
        distinit.torch.audit_module(distinit.Audit(dist), step, model)
    assert (count, next(batches, None)) == (len(loader), None)
    return distinit.fingerprint(model.state_dict())


@pytest.mark.slow
def test_training_depends_on_neither_ranks_nor_workers(job):
    [alone] = job(1, train, 0).results
    assert job(3, train, 2).results == [alone] * 3


def test_augmentation_follows_sample_and_epoch_and_leaves_the_generators_alone(dist):
    class Noise:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.rand(1).item(), np.random.rand()

    data = distinit.torch.SeededDataset(dist, Noise())
    epochs = distinit.torch.BatchSampler(dist, distinit.Sampler(dist, 2, 2, shuffle=False), 2)
    before = torch.get_rng_state()
    draws = [data[index] for batch in epochs for index in batch]
    assert torch.equal(before, torch.get_rng_state())
    assert draws[:2] == [data[0], data[1]]
    assert len({value for draw in draws for value in draw}) == 8


def test_every_generator_follows_the_leaf_and_is_put_back(dist):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    gradients = distinit.torch.GradientSum(dist, torch.nn.Linear(1, 1), 2)
    before = random.getstate()
    draws = [draw() for _ in gradients.leaves(7)]
    assert random.getstate() == before
    assert len({value for leaf in draws for value in leaf}) == 6
    distinit.torch.seed_leaf(dist, 7, 1, stream="")
    assert draw() == draws[1]


def test_a_leaf_fills_the_whole_generator_as_cpp_does(dist):
    stream = distinit.RandomStream(dist, "torch").for_leaf(3, 4)
    seed = stream.bits()
    twister = np.random.MT19937()
    key = [stream.bits() % 2**32 for _ in range(624)]
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}

    distinit.torch.seed_leaf(dist, 3, 4)
    assert torch.initial_seed() == seed
    assert (torch.rand(8) * 2**24).tolist() == (twister.random_raw(8) % 2**24).tolist()


def test_a_generator_with_another_layout_is_refused(dist, monkeypatch):
    class Longer(torch.Generator):
        def get_state(self):
            return torch.zeros(6000, dtype=torch.uint8)

    monkeypatch.setattr(torch, "default_generator", Longer())
    with pytest.raises(distinit.Error, match="6000 bytes"):
        distinit.torch.seed_leaf(dist, 3, 4, stream="")


def test_the_sum_is_that_of_plain_accumulation(dist):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 2, sparse=True), torch.nn.Linear(2, 1))
    for leaf in range(2):
        model(torch.tensor([leaf, 5])).sum().backward()
    expected = [parameter.grad.to_dense() for parameter in model.parameters()]
    for leaf in distinit.torch.GradientSum(dist, model, 2).leaves(0):
        model(torch.tensor([leaf, 5])).sum().backward()
    assert all(map(torch.equal, expected, (parameter.grad for parameter in model.parameters())))


def compile_for_two_shapes(dynamic):
    import torch

    import distinit.torch

    model = torch.nn.Linear(2, 2)
    gradients = distinit.torch.GradientSum(distinit.init(seed=1), model, 2)
    compiled = torch.compile(model, backend="eager", dynamic=dynamic)
    for leaf in gradients.leaves(0):
        compiled(torch.ones(2 + leaf, 2)).sum().backward()

    # An optimizer may compile a function for its parameters' shapes, alike on all ranks.
    update = torch.compile(lambda values: values.sin(), backend="eager")
    for step in (1, 2):
        for tensor in (torch.ones(2, 3), torch.ones(4, 5)):
            update(tensor)
        for leaf in gradients.leaves(step):
            compiled(torch.ones(2 + leaf, 2)).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, False])
def test_a_model_that_is_compiled_again_for_a_second_shape_is_refused(job, dynamic):
    outcome = job(1, compile_for_two_shapes, dynamic, status=None if dynamic is None else 0)
    assert ("has met a second shape" in outcome.err) == (dynamic is None)


def test_tensors_are_read_rightly_or_refused(dist):
    values = torch.arange(6.0).reshape(2, 3)
    negated = torch.complex(values, -values).conj().imag
    for odd in (values.T.contiguous().T, values.to_sparse(), negated, torch.nn.Parameter(values)):
        assert distinit.fingerprint(odd) == distinit.fingerprint(values.numpy())
    assert distinit.fingerprint(values.to(torch.float8_e5m2)) == distinit.fingerprint(
        values.to(torch.float8_e5m2).view(torch.uint8)
    )
    for out in (values.T, negated, values.to_sparse()):
        with pytest.raises(distinit.Error, match=r"contiguous|view"):
            distinit.allreduce_sum(dist, out)

    total = distinit.TreeSum(dist, 3, 1, torch.bfloat16)
    for leaf, value in enumerate([256, 1, 1]):
        total.add(leaf, torch.tensor([value], dtype=torch.bfloat16))
    assert total.finish(torch.empty(1, dtype=torch.bfloat16)).item() == 258

    filled = [
        distinit.RandomStream(dist, "a").fill(out, distinit.Normal())
        for out in (torch.empty(3, 2).T, np.empty((2, 3), "float32"))
    ]
    assert filled[0].tolist() == filled[1].tolist()


@pytest.mark.slow
def test_torch_distributed_starts_from_the_context(job):
    def rank():
        import torch

        import distinit

        dist = distinit.init(seed=1)
        distinit.torch.init_process_group(dist)
        total = torch.tensor(dist.rank + 1)
        torch.distributed.all_reduce(total)
        result = [torch.distributed.get_rank(), torch.distributed.get_backend(), total.item()]
        torch.distributed.destroy_process_group()
        return result

    assert job("1+1", rank).results == [[0, "gloo", 3], [1, "gloo", 3]]
