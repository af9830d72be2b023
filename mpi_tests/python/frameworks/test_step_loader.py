"""`StepLoader` and BatchNorm's running statistics, in a hand-written loop."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import distinit
import distinit.torch
from distinit.torch import GradientSum, StepLoader


def epoch_of(steps):
    return [[torch.as_tensor(batch).tolist() for batch in step.for_evaluation()] for step in steps]


def our_warnings(recwarn):
    return [str(item.message) for item in recwarn if item.category is distinit.DistinitWarning]


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def train(workers):
    import random

    import numpy as np
    import torch
    from torch import nn
    from torch.utils.data import DataLoader

    import distinit.torch

    dist = distinit.init(seed=5, seed_derivation="shared", deterministic=True)
    closed_over = np.random.default_rng(0)

    class Augmented(torch.utils.data.Dataset):
        own, epoch = None, 0
        shared = torch.Generator()

        def set_epoch(self, epoch):
            self.epoch, self.fresh = epoch, np.random.RandomState(epoch)

        def shift(self, index):
            return index + self.epoch + self.fresh.rand() + torch.rand((), generator=self.shared)

        def __len__(self):
            return 23

        def __getitem__(self, index):
            if self.own is None:
                info = torch.utils.data.get_worker_info()
                self.own = random.Random(info and info.id)
            return torch.rand(2, 4, 4) * self.shift(
                index
            ) + self.own.random() + np.random.rand(), index

    class Shuffled(torch.utils.data.IterableDataset):
        own = random.Random(0)

        def __iter__(self):
            is_in_worker = torch.utils.data.get_worker_info() is not None
            for index in self.own.sample(range(23), 23):
                yield torch.rand(2, 4, 4) + is_in_worker, index

    def collate(samples):
        images, indices = torch.utils.data.default_collate(samples)
        return images * closed_over.random() + random.random(), indices

    def run(dataset, stop=None, **options):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(2, 3, 2),
            nn.BatchNorm2d(3),
            nn.Dropout(),
            nn.InstanceNorm2d(3, track_running_stats=True),
            nn.BatchNorm2d(3, momentum=None),
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        gradients = distinit.torch.GradientSum(dist, model, 5)
        loader = DataLoader(dataset, 2, num_workers=workers, collate_fn=collate, **options)
        steps, seen = distinit.torch.StepLoader(dist, loader, 5), []
        while steps.epoch < 2:
            for step in steps:
                for images, indices in gradients.micro_batches(step):
                    (model(images).sigmoid().mean() / step.size).backward()
                    seen += indices.tolist()
                optimizer.step()
                if step.number == stop:
                    state, steps = steps.state_dict(), distinit.torch.StepLoader(dist, loader, 5)
                    steps.load_state_dict(state)
                    break
        everyones = distinit.allgather_object(dist, seen)
        assert sorted(index for own in everyones for index in own) == sorted([*range(23)] * 2)
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        return distinit.fingerprint(model.state_dict())

    mapped = run(Augmented(), shuffle=True, persistent_workers=workers > 0)
    streamed = run(Shuffled())
    for stop in (2, 3):
        assert (run(Augmented(), stop, shuffle=True), run(Shuffled(), stop)) == (mapped, streamed)
    assert run(Augmented()) != mapped
    return [mapped, streamed]


@pytest.mark.slow
def test_a_loop_gives_one_model_on_any_layout_with_any_workers_and_across_a_resume(job):
    alone, shared = job(1, train, 0), job("2+1", train, 2)
    assert shared.results == alone.results * 3
    assert "Warning" not in alone.err
    assert "one worker reads an IterableDataset, not 2" in shared.err
    assert "will depend" not in shared.err


def test_data_that_differs_between_ranks_is_named(job):
    def rank():
        import pytest
        import torch
        from torch.utils.data import DataLoader

        import distinit.torch

        dist = distinit.init(seed=1)

        class Sharded(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(dist.rank, 8, dist.size))

        by_rank = torch.Generator().manual_seed(dist.rank)
        for loader, message in [
            (DataLoader(Sharded()), "do not shard it yourself"),
            (DataLoader(range(8), shuffle=True, generator=by_rank), "alike on all ranks"),
            (DataLoader(torch.utils.data.random_split(range(80), [40, 40])[0]), "Subset"),
            (DataLoader(torch.rand(8)), "load different values"),
        ]:
            with pytest.raises(distinit.Error, match=message):
                list(distinit.torch.StepLoader(dist, loader, 4))

    job(2, rank)


@pytest.mark.parametrize("seed", range(20))
def test_steps_hold_the_loaders_batches_in_order(dist, seed):
    draw = random.Random(seed)
    count, micro_batches = draw.randrange(40), draw.randint(1, 6)
    size = draw.choice([None, 1, 2, 5])
    options = {"batch_size": size, "drop_last": size is not None and draw.random() < 0.5}
    batches = [torch.as_tensor(batch).tolist() for batch in DataLoader(range(count), **options)]
    expected = [batches[at : at + micro_batches] for at in range(0, len(batches), micro_batches)]
    indexed = StepLoader(dist, DataLoader(range(count), **options), micro_batches)
    streamed = StepLoader(dist, DataLoader(Stream(count), **options), micro_batches)
    assert epoch_of(indexed) == epoch_of(streamed) == expected
    assert len(indexed) == len(expected)
    assert [step.size for step in streamed] == list(map(len, expected))


def test_the_order_follows_the_seed_the_epoch_and_the_users_generator_alone(dist):
    def order(epoch=0, seed=None, **options):
        steps = StepLoader(dist, DataLoader(range(20), 20, True, **options), 1, seed=seed)
        steps.set_epoch(epoch)
        torch.rand(1)
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
        [[samples]] = epoch_of(steps)
        assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
        assert (np.random.get_state()[1] == before[2]).all()
        return tuple(samples)

    own = [order(generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
    assert order() == order(seed=42) and own[0] == own[1]
    assert len({order(), order(1), order(seed=1), *own}) == 5


def test_a_distributed_sampler_gives_its_whole_order_and_its_epoch(dist):
    sampler = DistributedSampler(range(7), num_replicas=3, rank=1, seed=4)
    whole = DistributedSampler(range(7), num_replicas=1, rank=0, seed=4)
    steps = StepLoader(dist, DataLoader(range(7), 7, sampler=sampler), 2)
    sampler.set_epoch(5)
    for epoch in (5, 6):
        whole.set_epoch(epoch)
        assert epoch_of(steps) == [[list(whole)]]


def test_a_workers_start_function_sees_the_users_data_set(dist):
    class Data(list):
        def __getitem__(self, index):
            return index + self.offset

    def start(_number):
        torch.utils.data.get_worker_info().dataset.offset = 10

    loader = DataLoader(Data([0, 0]), 2, num_workers=1, worker_init_fn=start)
    assert epoch_of(StepLoader(dist, loader, 1)) == [[[10, 11]]]


STATE = """{"version": 1, "seed": 7, "micro_batches": 2, "epoch": 3, "step": 1, "number": 7,
            "digest": "43179e25e6c89f184cb1a9d28bd3a1de"}"""


def test_a_saved_state_of_version_1_goes_on_with_the_same_samples_and_draws(dist, recwarn):
    def collate(samples):
        return [*samples, random.randrange(1000)]

    steps = StepLoader(dist, DataLoader(range(8), 2, True, collate_fn=collate), 2)
    steps.load_state_dict(json.loads(STATE))
    steps.set_epoch(3)
    [step] = steps
    drawn = [[*batch, random.randrange(1000)] for batch in step.for_evaluation()]
    assert (step.epoch, step.number, drawn) == (3, 7, [[1, 4, 573, 232], [0, 6, 519, 146]])
    assert not our_warnings(recwarn)


def test_a_resume_that_would_go_wrong_is_refused(dist):
    state = json.loads(STATE)
    for size, micro_batches, message in [(3, 2, "other samples"), (2, 3, "micro_batches=2, not 3")]:
        steps = StepLoader(dist, DataLoader(range(8), size, True), micro_batches)
        with pytest.raises(distinit.Error, match=message):
            steps.load_state_dict(state)
            list(steps)
    for bad, message in [
        (state | {"version": 2}, "upgrade"),
        (state | {"step": "1"}, "state_dict"),
        (state | {"step": -1}, "state_dict"),
        ({"version": 1}, "state_dict"),
        ([], "state_dict"),
    ]:
        with pytest.raises(distinit.Error, match=message):
            steps.load_state_dict(bad)


def test_bad_arguments_are_refused(dist):
    class OwnWay(DataLoader):
        def __iter__(self):
            return iter([])

    for count in (0, -1, 2.0, "2", True, None, 2**40):
        with pytest.raises(distinit.Error, match="micro_batches cannot be"):
            StepLoader(dist, DataLoader([1]), count)
    for loader in ([1], OwnWay([1])):
        with pytest.raises(distinit.Error, match=type(loader).__name__):
            StepLoader(dist, loader, 1)
    [step] = StepLoader(dist, DataLoader([1]), 2)
    with pytest.raises(distinit.Error, match=r"2 micro-batches.* 3"):
        GradientSum(dist, torch.nn.Linear(1, 1), 3).micro_batches(step)


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.BatchNorm1d(3),
        torch.nn.BatchNorm1d(3, momentum=None),
        torch.nn.BatchNorm1d(3, momentum=1.0, affine=False),
        torch.nn.InstanceNorm1d(3, momentum=0.3, track_running_stats=True),
        torch.nn.BatchNorm1d(3).eval(),
    ],
)
def test_running_statistics_are_those_of_plain_pytorch(dist, recwarn, layer):
    plain, first = copy.deepcopy(layer), copy.deepcopy(layer.state_dict())
    gradients = GradientSum(dist, layer, 4, unused="none")
    for step in range(3):
        for leaf in gradients.leaves(step, stream="test"):
            # Not at all, once, or several times.
            for _ in range(leaf):
                inputs = torch.randn(5, 3, 2) * leaf + step
                plain(inputs)
                layer(inputs)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=1e-6, atol=1e-6)
    assert torch.equal(layer.running_mean, first["running_mean"]) != layer.training
    assert not our_warnings(recwarn)


@pytest.mark.parametrize("shape", [(120, 120), (300,)], ids=["many objects", "a long list"])
def test_a_generator_is_reseeded_wherever_the_data_set_holds_it(dist, shape):
    class Part(torch.utils.data.Dataset):
        pass

    class Data(Part):
        def __init__(self, own_seed):
            self.parts = np.frompyfunc(lambda _: Part(), 1, 1)(np.empty(shape)).tolist()
            self.last().noise = random.Random(own_seed)

        def last(self):
            return self.parts[-1][-1] if len(shape) == 2 else self.parts[-1]

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.last().noise.random()

    first, second = (epoch_of(StepLoader(dist, DataLoader(Data(seed)), 2)) for seed in (1, 2))
    assert first == second
    assert first[0][0] != first[0][1]
