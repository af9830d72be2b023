"""A property test: whatever micro-batches write to the model, a step computes what DDP would."""

import pytest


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
