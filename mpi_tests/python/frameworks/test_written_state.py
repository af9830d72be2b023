"""Micro-batches that write to the model. A step computes what DDP would on one device for each."""

import gc
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import distinit
import distinit.torch


def train_models_that_write(seeds):
    """For each seed or layer: our model's fingerprint, and on one rank those of two references."""
    import copy
    import random

    import torch
    from torch import nn

    import distinit
    import distinit.torch

    dist = distinit.init(seed=3, deterministic=True, seed_derivation="shared")

    def through_numpy(layer, name, value):
        getattr(layer, name).detach().numpy()[...] = value.numpy()

    def by_assignment(layer, name, value):
        is_parameter = name in layer._parameters
        setattr(layer, name, nn.Parameter(value, requires_grad=False) if is_parameter else value)

    def with_a_counter(layer, name, value):
        layer.count += 1
        getattr(layer, name).data.copy_(value + layer.count)

    def with_a_new_shape(layer, name, value):
        grown = torch.cat([value.flatten(), value.flatten()[:1]])
        layer.register_buffer(name, grown[random.randrange(3) :].clone(), persistent=False)

    def with_a_second_buffer(layer, _name, value):
        if random.random() < 0.3 and hasattr(layer, "extra"):
            del layer.extra
        else:
            layer.register_buffer("extra", value if random.random() < 0.7 else None)

    for_any_tensor = [
        lambda layer, name, value: getattr(layer, name).detach().copy_(value),
        lambda layer, name, value: getattr(layer, name).data.copy_(value),
        lambda layer, name, value: setattr(getattr(layer, name), "data", value),
        through_numpy,
        with_a_counter,
    ]
    ways = {
        "weight": for_any_tensor,
        "frozen": [*for_any_tensor, by_assignment],
        "table": [*for_any_tensor, by_assignment, with_a_new_shape, with_a_second_buffer],
        "flags": for_any_tensor[:-1],
    }

    class Writer(nn.Module):
        def __init__(self, choices):
            super().__init__()
            weight = torch.randn(3, 3)
            self.weight = nn.Parameter(weight.t() if choices.random() < 0.5 else weight)
            self.frozen = nn.Parameter(torch.randn(3, dtype=torch.float64), requires_grad=False)
            self.register_buffer("table", torch.randn(4, 6)[:, ::2])
            self.register_buffer("flags", torch.zeros(3, dtype=torch.uint8))
            self.count = 0
            # Each write begins in some step, and then happens in some of the micro-batches.
            self.writes = [
                (name, choices.choice(ways[name]), choices.randrange(3), choices.choice([0.4, 1]))
                for name in choices.sample(sorted(ways), choices.randint(1, 3))
            ]

        def forward(self, values, step):
            for name, write, first_step, chance in self.writes:
                old = getattr(self, name).detach()
                if step >= first_step and random.random() < chance:
                    write(self, name, (old * 0.5 + 9 * values.detach().abs().mean()).to(old.dtype))
            shift = self.frozen.float().sum() + sum(buffer.sum() for buffer in self.buffers())
            return (values @ self.weight / 9 + shift.sin()).tanh()

    class Stock(nn.Module):
        def __init__(self, layer, input_of=lambda values: values):
            super().__init__()
            self.first, self.layer, self.input_of = nn.Linear(3, 3), layer, input_of

        def forward(self, values, _step):
            return self.layer(self.input_of(self.first(values)))

    class DynamicRope(nn.Module):
        """Like that of Transformers, its frequencies follow the longest sequence so far."""

        def __init__(self):
            super().__init__()
            self.longest = 1
            self.register_buffer("frequencies", torch.ones(3), persistent=False)

        def forward(self, values):
            length = torch.randint(50, ())
            if length > self.longest:
                self.longest = length
                self.register_buffer("frequencies", torch.ones(3) / length, persistent=False)
            return values * self.frequencies

    class Codebook(nn.Module):
        """Its flag, its counter and its cache's key lie above the tensors that they go with."""

        def __init__(self):
            super().__init__()
            self.book, self.cache = nn.Linear(3, 3), nn.Module()
            self.cache.register_buffer("ramp", None, persistent=False)
            self.is_initialized, self.calls, self.shape = False, 0, None

        def forward(self, values):
            if not self.is_initialized:
                self.book.weight.data.copy_(values[:3])
            self.is_initialized, self.calls = True, self.calls + 1
            self.book.bias.data += self.calls
            if self.shape != values.shape:
                self.shape, self.cache.ramp = values.shape, torch.rand_like(values)
            return self.book(values) * self.cache.ramp

    def loss_of(model, step):
        values = torch.randn(4, 3)
        for layer in model:
            values = layer(values, step)
        return values.square().sum()

    def state_of(model):
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        return distinit.fingerprint(dict(sorted(tensors.items())))

    def tree_sum(values):
        if len(values) == 1:
            return values[0]
        half = 1 << (len(values) - 1).bit_length() - 1
        return tree_sum(values[:half]) + tree_sum(values[half:])

    def update(model):
        for tensor in model.parameters():
            if tensor.grad is not None:
                tensor.data -= 0.125 * tensor.grad
                tensor.grad = None

    def ours(model, leaves):
        gradients = distinit.torch.GradientSum(dist, model, leaves, overlap=leaves % 2 == 1)
        for step in range(4):
            for _ in gradients.leaves(step, stream=""):
                loss_of(model, step).backward()
            update(model)
        return model

    def on_a_device_each(model, leaves):
        for step in range(4):
            replicas = [copy.deepcopy(model) for _ in range(leaves)]
            for leaf, replica in enumerate(replicas):
                distinit.torch.seed_leaf(dist, step, leaf, stream="")
                loss_of(replica, step).backward()
            by_name = [dict(replica.named_parameters()) for replica in replicas]
            model = replicas[0]
            for name, tensor in model.named_parameters():
                if tensor.grad is not None:
                    tensor.grad = tree_sum([parameters[name].grad for parameters in by_name])
            update(model)
        return model

    def accumulating(model, leaves):
        for step in range(4):
            for leaf in range(leaves):
                distinit.torch.seed_leaf(dist, step, leaf, stream="")
                loss_of(model, step).backward()
            update(model)
        return model

    def three_ways(make, leaves):
        results = []
        for train in (ours, on_a_device_each, accumulating) if dist.size == 1 else (ours,):
            torch.manual_seed(0)
            results.append(state_of(train(nn.ModuleList(make()), leaves)))
        return results

    def random_model(seed):
        choices = random.Random(seed)
        return [Writer(choices) for _ in range(choices.randint(1, 3))]

    results = {
        f"seed {seed}": three_ways(lambda seed=seed: random_model(seed), [2, 3, 5, 6][seed % 4])
        for seed in range(seeds)
    }
    for name, make in {
        "spectral norm": lambda: Stock(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))),
        "max_norm": lambda: Stock(
            nn.Embedding(50, 3, max_norm=0.5), lambda x: (x * 99).long() % 50
        ),
        "observer": lambda: Stock(torch.ao.quantization.FakeQuantize()),
        "codebook": lambda: Stock(Codebook()),
        "dynamic rope": lambda: Stock(DynamicRope()),
    }.items():
        results[name] = three_ways(lambda make=make: [make()], 5)
    return results


@pytest.fixture(scope="module")
def alone(job):
    [results] = job(1, train_models_that_write, 40).results
    return results


def test_any_write_gives_the_model_of_one_device_for_each_micro_batch(alone):
    assert [name for name, (ours, expected, _) in alone.items() if ours != expected] == []
    assert [name for name, (ours, _, accumulated) in alone.items() if ours == accumulated] == []


@pytest.mark.parametrize(
    "layout", ["2+1", *(pytest.param(layout, marks=pytest.mark.slow) for layout in "23")]
)
def test_any_write_gives_one_model_on_any_layout(job, alone, layout):
    outcome = job(layout, train_models_that_write, 40)
    expected = {name: results[:1] for name, results in alone.items()}
    assert outcome.results == [expected] * sum(map(int, layout.split("+")))
    assert "DistinitWarning" not in outcome.err


def train_beside_ddp():
    """For each model: the weights under distinit, under stock DDP, and without the feature."""
    import copy

    import torch
    import torch.distributed.nn.functional as with_gradients
    from torch import nn

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    distinit.torch.init_process_group(dist)
    data = torch.randn(4, dist.size, 5, 3)

    class Byol(nn.Module):
        def __init__(self, has_feature):
            super().__init__()
            self.student = nn.Linear(3, 3)
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)
            self.register_buffer("center", torch.zeros(3))
            self.rate = 0.3 if has_feature else 0

        def forward(self, x):
            for old, new in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                old.data.lerp_(new.data, self.rate)
            target = self.teacher(x.flip(1)) - self.center
            self.center = self.center.lerp(target.mean(0), self.rate)
            return (self.student(x) - target).square().mean()

    class Contrastive(nn.Module):
        def __init__(self, has_feature):
            super().__init__()
            self.encoder, self.gathers = nn.Linear(3, 3), has_feature

        def forward(self, x):
            queries, keys = self.encoder(x), self.encoder(x.sin())
            labels = torch.arange(len(x))
            if self.gathers:
                keys = torch.cat(with_gradients.all_gather(keys))
                labels += len(x) * dist.rank
            return nn.functional.cross_entropy(queries @ keys.T, labels)

    def train(kind, has_feature, under_ddp):
        torch.manual_seed(0)
        model = kind(has_feature)
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        if under_ddp:
            wrapped = nn.parallel.DistributedDataParallel(model)
        else:
            gradients = distinit.torch.GradientSum(dist, model, dist.size)
        for step, batches in enumerate(data):
            if under_ddp:
                optimizer.zero_grad()
                wrapped(batches[dist.rank]).backward()
            else:
                for leaf in gradients.leaves(step):
                    (model(batches[leaf]) / dist.size).backward()
            optimizer.step()
        return torch.cat([tensor.flatten() for tensor in model.state_dict().values()]).tolist()

    ways = [(True, False), (True, True), (False, False)]
    results = {kind.__name__: [train(kind, *way) for way in ways] for kind in (Byol, Contrastive)}

    # Gloo adds these in another order.
    terms = torch.tensor([2.0**24, 1, -(2.0**24)]).repeat(99)
    for _ in distinit.torch.GradientSum(dist, nn.Linear(1, 1), dist.size).leaves(0):
        total = terms.roll(dist.rank)
        torch.distributed.all_reduce(total)
    results["has our order"] = total.equal(distinit.allreduce(dist, terms.roll(dist.rank)))
    torch.distributed.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def beside_ddp(job):
    return job(3, train_beside_ddp).results


@pytest.mark.parametrize("model", ["Byol", "Contrastive"])
def test_a_teacher_and_a_contrastive_loss_follow_stock_ddp(beside_ddp, model):
    _, under_ddp, without_feature = beside_ddp[0][model]
    for results in beside_ddp:
        assert results[model][0] == pytest.approx(under_ddp, abs=1e-6)
    assert without_feature != pytest.approx(under_ddp, abs=1e-3)


def test_a_collective_in_a_micro_batch_adds_in_our_order(beside_ddp):
    assert [results["has our order"] for results in beside_ddp] == [True] * 3


def run_steps(dist, model, steps, body):
    gradients = distinit.torch.GradientSum(dist, model, 2)
    for step in range(steps):
        for _ in gradients.leaves(step, stream=""):
            body(step)


def test_a_large_weight_is_restored_if_its_first_step_wrote_it_and_else_refused(dist):
    model = torch.nn.Linear(1500, 1500, bias=False)
    torch.nn.init.zeros_(model.weight)
    run_steps(dist, model, 3, lambda _: model.weight.data.add_(1))
    assert model.weight.unique().tolist() == [3]
    with pytest.raises(
        distinit.Error, match=r"'weight' was written .* step 2, .* cannot be undone"
    ):
        run_steps(dist, model, 3, lambda step: model.weight.data[7, 7].add_(step == 2))


def test_a_teacher_as_large_as_its_student_may_begin_to_move_late(dist):
    student, teacher = torch.nn.Linear(4200, 4200), torch.nn.Linear(4200, 4200)
    torch.nn.init.zeros_(teacher.requires_grad_(False).weight)
    model = torch.nn.ModuleList([student, teacher])
    run_steps(dist, model, 3, lambda step: teacher.weight.add_(step == 2))
    assert teacher.weight.max() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.append(torch.nn.BatchNorm1d(1, affine=False)), "'1.running_mean'"),
        (lambda model: model.graph.mul_(2), "'graph' was written"),
    ],
)
def test_a_change_that_cannot_be_undone_names_the_tensor(dist, change, message):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model.register_buffer("graph", torch.eye(2).to_sparse())
    run_steps(dist, model, 1, lambda _: None)
    with pytest.raises(distinit.Error, match=message):
        run_steps(dist, model, 1, lambda _: change(model))


def test_a_write_that_follows_a_plain_counter_is_refused_and_a_total_is_left_alone(dist):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("codebook", torch.zeros(1))
    model.calls = 0

    def count_and_reset(_step):
        model.calls += 1
        model.codebook += model.calls == 7

    run_steps(dist, model, 2, count_and_reset)
    assert model.calls == 4
    with pytest.raises(distinit.Error, match=r"'calls' .* register_buffer"):
        run_steps(dist, model, 2, count_and_reset)
    assert model.codebook == 0


def test_a_layers_own_generator_follows_the_micro_batch(dist):
    model = torch.nn.Linear(1, 1)

    def draws(own_seed, step):
        model.noise = torch.Generator().manual_seed(own_seed)
        leaves = distinit.torch.GradientSum(dist, model, 2).leaves(step, stream="")
        return [torch.rand(1, generator=model.noise).item() for _ in leaves]

    assert draws(1, 0) == draws(2, 0)
    assert len({*draws(1, 0), *draws(1, 1)}) == 4
    assert model.noise.initial_seed() == 1


@pytest.mark.parametrize("teacher_trains", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_a_teacher_that_copies_its_students_statistics_gets_micro_batch_zeros(
    dist, teacher_trains, affine
):
    student = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2, affine=affine))
    teacher = torch.optim.swa_utils.AveragedModel(student).train(teacher_trains)
    gradients = distinit.torch.GradientSum(dist, torch.nn.ModuleList([student, teacher]), 8)
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for step in range(6):
        for leaf in gradients.leaves(step, stream=""):
            teacher.update_parameters(student)
            inputs = torch.randn(4, 2)
            (student(inputs) - teacher(inputs.flip(1)).detach()).square().mean().backward()
            if leaf == 0:
                expected = distinit.fingerprint(teacher.state_dict())
        assert step == 0 or distinit.fingerprint(teacher.state_dict()) == expected
        optimizer.step()
    assert student[1].num_batches_tracked == 48


def test_a_flag_is_undone_with_the_freezing_that_it_records(dist):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    model.is_frozen = False

    def freeze_once(_step):
        if not model.is_frozen:
            model[0].requires_grad_(False)
            model.is_frozen = True
        model(torch.ones(1)).backward()

    run_steps(dist, model, 1, freeze_once)
    assert (model.is_frozen, model[0].bias.requires_grad, model[0].bias.grad) == (True, False, None)
    assert model[1].bias.grad == 2


def test_a_plain_tensor_that_is_written_beside_a_buffer_is_refused(dist):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("queue", torch.zeros(9))
    model.position = torch.zeros((), dtype=torch.long)

    def enqueue(_step):
        model.queue[model.position] = 1
        model.position += 1

    with pytest.raises(distinit.Error, match=r"'position' .* register_buffer"):
        run_steps(dist, model, 1, enqueue)


def test_a_module_that_holds_its_own_sum_is_collected(dist):
    model = torch.nn.Linear(1, 1)
    model.gradients = distinit.torch.GradientSum(dist, model, 1)
    list(model.gradients.leaves(0, stream=""))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_between_steps_no_old_memory_of_the_model_is_held(dist):
    model = torch.nn.Linear(2, 2)
    gradients = distinit.torch.GradientSum(dist, model, 2)
    list(gradients.leaves(0, stream=""))
    memory = StorageWeakRef(model.weight.untyped_storage())
    assert not memory.expired()
    model.double()
    assert memory.expired()


def test_a_micro_batchs_gradients_are_freed_before_the_next_one_runs(dist):
    model, memories = torch.nn.Linear(2, 2), []
    for _ in distinit.torch.GradientSum(dist, model, 3).leaves(0, stream=""):
        assert all(memory.expired() for memory in memories)
        model(torch.ones(2)).sum().backward()
        memories.append(StorageWeakRef(model.weight.grad.untyped_storage()))
        assert not memories[-1].expired()


def test_a_step_that_is_left_leaves_no_trace_in_the_buffers(dist):
    model = torch.nn.BatchNorm1d(2)
    model.register_buffer("seen", torch.zeros(()))
    model.register_buffer("last", torch.zeros(2))
    before = distinit.fingerprint(model.state_dict())
    for leaf in distinit.torch.GradientSum(dist, model, 3).leaves(0, stream=""):
        model.last = model(torch.randn(4, 2))[0].detach()
        model.seen += 1
        assert distinit.fingerprint(model.state_dict()) != before
        if leaf == 1:
            break
    assert distinit.fingerprint(model.state_dict()) == before
