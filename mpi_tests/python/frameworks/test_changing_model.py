"""GradientSum when the model, the optimizer or the loop is not as it was."""

import pytest
import torch

import distinit
import distinit.torch


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))


def run_step(gradients, model, step):
    for leaf in gradients.leaves(step, stream="test"):
        model(torch.full((1, 2), leaf + 1.0)).sum().backward()


def our_warnings(recwarn):
    return [str(item.message) for item in recwarn if item.category is distinit.DistinitWarning]


def test_a_layer_that_is_frozen_later_gets_no_gradient(dist, recwarn):
    model = two_layers()
    gradients = distinit.torch.GradientSum(dist, model, 2)
    run_step(gradients, model, 0)
    model[0].requires_grad_(False)
    run_step(gradients, model, 1)
    assert [parameter.grad is None for parameter in model.parameters()] == [1, 1, 0, 0]
    assert our_warnings(recwarn) == []


def test_a_loop_may_freeze_and_unfreeze_what_was_trained_at_first(dist):
    model = two_layers()
    gradients = distinit.torch.GradientSum(dist, model, 2)
    model.requires_grad_(False)
    for _ in gradients.leaves(0, stream="test"):
        model[1].requires_grad_(True)
        model(torch.ones(2)).sum().backward()
    assert model[0].bias.grad is None
    assert model[1].bias.grad.item() == 2


@pytest.mark.parametrize("makes_a_new_sum", [False, True])
def test_a_frozen_layer_loses_its_gradient_under_a_new_name_or_a_new_sum(dist, makes_a_new_sum):
    model = two_layers()
    gradients = distinit.torch.GradientSum(dist, model, 2)
    run_step(gradients, model, 0)
    frozen = model[1].requires_grad_(False)
    model.insert(1, torch.nn.Tanh())
    run_step(distinit.torch.GradientSum(dist, model, 2) if makes_a_new_sum else gradients, model, 1)
    assert frozen.bias.grad is None


def test_a_leaf_may_step_an_optimizer_only_if_it_puts_the_weights_back(dist):
    model = two_layers()
    inner = torch.optim.SGD(model.parameters(), lr=1)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def step(puts_back):
        for _ in distinit.torch.GradientSum(dist, model, 2).leaves(0, stream="test"):
            model(torch.ones(2)).sum().backward()
            inner.step()
            if puts_back:
                model.load_state_dict(weights)

    step(puts_back=True)
    assert model[1].bias.grad.item() == 2
    with pytest.raises(distinit.Error, match="changed the weights inside a micro-batch"):
        step(puts_back=False)


def test_a_removed_parameter_does_not_keep_its_last_gradient(dist):
    model = two_layers()
    gradients = distinit.torch.GradientSum(dist, model, 2)
    run_step(gradients, model, 0)
    removed = model.pop(1)
    run_step(gradients, model, 1)
    assert removed.bias.grad is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model[0].requires_grad_(), "'0.weight' got a gradient, but was frozen"),
        (lambda model: model.append(torch.nn.Linear(1, 1)), "'2.weight' was added"),
        (lambda model: model.double(), "'1.weight' was converted"),
    ],
)
def test_a_change_inside_the_loop_is_an_error(dist, change, message):
    model = two_layers()
    model[0].requires_grad_(False)
    with pytest.raises(distinit.Error, match=message):
        for _ in distinit.torch.GradientSum(dist, model, 1).leaves(0, stream="test"):
            change(model)
            model(torch.ones(2, dtype=model[0].bias.dtype)).sum().backward()


def leave_by_zip(leaves, backward):
    for _ in zip(range(2), leaves, strict=False):
        backward()


def leave_by_break(leaves, backward):
    for _ in leaves:
        backward()
        break


def leave_a_held_loop(leaves, backward):
    leave_a_held_loop.held = leaves
    leave_by_break(leaves, backward)


def never_enter(leaves, backward):
    backward()


@pytest.mark.parametrize("loop", [leave_by_zip, leave_by_break, leave_a_held_loop, never_enter])
def test_no_weight_moves_after_a_loop_that_did_not_end(dist, recwarn, loop):
    model = two_layers()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    before = distinit.fingerprint(model.state_dict())
    gradients = distinit.torch.GradientSum(dist, model, 2)
    loop(gradients.leaves(5, stream="test"), lambda: model(torch.ones(2)).sum().backward())
    with pytest.raises(distinit.Error, match=r"SGD.step\(\) .* step 5 .* do not break"):
        optimizer.step()
    assert distinit.fingerprint(model.state_dict()) == before

    run_step(gradients, model, 6)
    optimizer.step()
    assert distinit.fingerprint(model.state_dict()) != before
    assert ["step 5 were never summed" in text for text in our_warnings(recwarn)] == [True]


def test_a_held_loop_that_is_left_in_the_same_function_is_an_error(dist):
    model = two_layers()
    leaves = distinit.torch.GradientSum(dist, model, 2).leaves(0, stream="test")
    for _ in zip(range(2), leaves, strict=False):
        model(torch.ones(2)).sum().backward()
    with pytest.raises(distinit.Error, match="before the gradients of step 0 were summed"):
        torch.optim.SGD(model.parameters(), lr=1).step()


@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_update_under_an_iterator_that_outlives_its_loop_is_an_error_at_the_next_step(
    dist, is_dropped
):
    model = two_layers()
    gradients = distinit.torch.GradientSum(dist, model, 2)
    numbered = enumerate(gradients.leaves(0, stream="test"))
    leave_by_break(numbered, lambda: model(torch.ones(2)).sum().backward())
    torch.optim.SGD(model.parameters(), lr=1).step()
    if is_dropped:
        del numbered
    with pytest.raises(distinit.Error, match=r"changed the weights .* step 0"):
        gradients.leaves(1, stream="test")


def leave_the_last_step_unseen():
    import torch

    import distinit.torch

    model = torch.nn.Linear(2, 1)
    numbered = enumerate(distinit.torch.GradientSum(distinit.init(), model, 2).leaves(0))
    for _ in numbered:
        model(torch.ones(2)).sum().backward()
        break
    torch.optim.SGD(model.parameters(), lr=1).step()


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_such_an_update_in_the_last_step_fails_the_job_at_its_exit(job, ranks):
    assert "step 0" in job(ranks, leave_the_last_step_unseen, status=1).err


def test_a_loop_that_is_left_gives_no_gradient_to_a_manual_update(dist):
    model = two_layers()
    for _ in distinit.torch.GradientSum(dist, model, 2).leaves(0, stream="test"):
        model(torch.ones(2)).sum().backward()
        break
    assert model[1].bias.grad is None


def test_a_leaf_may_run_an_optimizer_on_other_tensors(dist):
    model = two_layers()
    for _ in distinit.torch.GradientSum(dist, model, 1).leaves(0, stream="test"):
        noise = torch.zeros(2, requires_grad=True)
        model(noise).sum().backward()
        torch.optim.SGD([noise], lr=1).step()
    assert noise.any()


@pytest.mark.parametrize("unused", [None, "zeros", "none"])
def test_an_unused_parameter_gets_no_gradient_unless_the_user_asks_for_zeros(dist, recwarn, unused):
    model = torch.nn.ModuleDict({"body": two_layers(), "head": torch.nn.Linear(1, 1, bias=False)})
    optimizer = torch.optim.AdamW(model.parameters())
    before = model.head.weight.item()
    gradients = distinit.torch.GradientSum(dist, model, 2, **({"unused": unused} if unused else {}))
    for step in range(3):
        run_step(gradients, model.body, step)
        optimizer.step()
    assert (model.head.weight.item() == before) == (unused != "zeros")
    assert our_warnings(recwarn) == []


def test_a_layer_that_starts_training_later_is_refused_then(dist):
    model = torch.nn.Sequential(torch.nn.SyncBatchNorm(2)).eval()
    gradients = distinit.torch.GradientSum(dist, model, 2)
    list(gradients.leaves(0, stream="test"))
    model.train()
    with pytest.raises(distinit.Error, match=r"'0' \(SyncBatchNorm\)"):
        list(gradients.leaves(1, stream="test"))


def test_a_second_pass_of_a_step_must_name_its_stream(dist):
    sums = [distinit.torch.GradientSum(dist, torch.nn.Linear(1, 1), 1) for _ in range(3)]

    def distinct_draws(step, streams):
        passes = zip(sums, streams, strict=True)
        return len({torch.rand(1).item() for own, name in passes for _ in own.leaves(step, **name)})

    assert distinct_draws(70, [{}, {"stream": "fake"}, {"stream": "generator"}]) == 3
    assert distinct_draws(71, [{}, {"stream": ""}, {"stream": ""}]) == 1
    with pytest.raises(distinit.Error, match="step 72 is seeded a second time"):
        distinct_draws(72, [{}] * 3)


def train_with_random_changes(seeds):
    """For each seed: the fingerprint of the weights, or "error"."""
    import random

    import torch

    import distinit

    dist = distinit.init(seed=3, deterministic=True)

    def new_layer(choices):
        layer = torch.nn.Linear(3, 3)
        distinit.RandomStream(choices.getrandbits(32), "").fill(layer.weight, distinit.Normal())
        torch.nn.init.zeros_(layer.bias)
        return layer.requires_grad_(choices.random() < 0.7)

    def change(model, choices):
        index = choices.randrange(len(model))
        layer, kind = model[index], choices.randrange(9)
        if kind < 3:
            layer.requires_grad_(not layer.weight.requires_grad)
        elif kind == 3:
            model.insert(index, new_layer(choices))
        elif kind == 4:
            model[index] = new_layer(choices)
        elif kind == 5 and len(model) > 1:
            model.pop(index)
        elif kind == 6:
            layer.to(choices.choice([torch.float32, torch.float64, torch.bfloat16]))
        elif kind == 7 and model[0].weight.dtype == layer.weight.dtype:
            layer.weight = model[0].weight
        elif kind == 8 and choices.random() < 0.3:
            # From the rank's own generator: a mistake, and a result that no layout shares.
            layer.reset_parameters()
            return True
        return False

    def train(seed):
        choices = random.Random(seed)
        model = torch.nn.ModuleList(new_layer(choices) for _ in range(3))
        gradients = distinit.torch.GradientSum(dist, model, choices.choice([2, 5]))
        has_erred = False
        for step in range(8):
            has_erred |= step > 0 and change(model, choices)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
            for _ in gradients.leaves(100 * seed + step):
                values = torch.randn(2, 3, requires_grad=True)
                for layer in model:
                    values = (values.to(layer.weight.dtype) @ layer.weight + layer.bias).tanh()
                values.sum().backward()
            optimizer.step()
        return "error" if has_erred and dist.size == 1 else distinit.fingerprint(model.state_dict())

    results = []
    for seed in range(seeds):
        try:
            results.append(train(seed))
        except distinit.Error as error:
            assert "hold different values" in str(error)
            results.append("error")
    return results


@pytest.mark.slow
def test_a_model_that_changes_at_random_gives_the_one_rank_result_or_an_error(job):
    [alone] = job(1, train_with_random_changes, 30).results
    assert 0 < alone.count("error") < 10
    assert len(set(alone)) == 31 - alone.count("error")
    for ranks in (2, 3):
        outcome = job(ranks, train_with_random_changes, 30)
        assert outcome.results == [alone] * ranks
        assert "Warning" not in outcome.err


def make_mistakes():
    import torch

    import distinit

    dist = distinit.init(seed=1)
    results = {}

    def train(name, between_steps=None, more_parameters=(), skips=False, broadcasts=True):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        if broadcasts:
            distinit.torch.broadcast_parameters(dist, model)
        gradients = distinit.torch.GradientSum(dist, model, 2)
        idle = torch.optim.SGD(model[0].parameters(), lr=0)
        optimizer = torch.optim.SGD([*model.parameters(), *more_parameters], lr=0.1)
        try:
            for step in range(1 if skips and dist.rank == 1 else 0, 2):
                before = distinit.fingerprint(model.state_dict())
                for leaf in gradients.leaves(step, stream=""):
                    (model(torch.ones(2)).sum() + sum(more_parameters) * leaf).backward()
                idle.step()
                optimizer.step()
                if between_steps:
                    between_steps(model)
        except distinit.Error as error:
            assert distinit.fingerprint(model.state_dict()) == before
            results[name] = str(error)

    def add_layer(model):
        layer = torch.nn.Linear(2, 2, bias=False)
        layer.weight.data[0] = 0
        model.append(layer)

    train("one rank freezes", lambda model: model[0].requires_grad_(dist.rank == 0))
    train("a new layer", add_layer)
    train("outside", more_parameters=[torch.tensor(1.0, requires_grad=True)])
    train("a skipped step", skips=True)
    train("no broadcast", broadcasts=False)

    data = torch.utils.data.TensorDataset(torch.arange(50))
    own, _ = torch.utils.data.random_split(data, [40, 10])

    def wrap(dataset):
        return distinit.torch.SeededDataset(dist, torch.utils.data.ConcatDataset([data, dataset]))

    for name, subset in [("subset", own), ("same subset", torch.utils.data.Subset(data, [1, 2]))]:
        try:
            if dist.rank == 0:
                wrap(own)
            wrap(subset)
        except distinit.Error as error:
            results[name] = str(error)
    distinit.torch.init_process_group(dist)
    if dist.rank == 0:
        wrap(own)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

    # Healthy: each leaf trains one layer, and replaces a frozen table.
    model = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(2))
    model.table = torch.nn.Parameter(torch.ones(1), requires_grad=False)
    distinit.torch.broadcast_parameters(dist, model)
    gradients = distinit.torch.GradientSum(dist, model, 2)
    for step in range(3):
        for leaf in gradients.leaves(step):
            model.table = torch.nn.Parameter(torch.ones(leaf + 1), requires_grad=False)
            model[1 - leaf].requires_grad_(False)
            model[leaf].requires_grad_(True)(torch.ones(1)).backward()
    assert [layer.bias.grad.item() for layer in model] == [1, 1]
    results["afterwards"] = distinit.exact_sum(dist, 1)
    return results


def test_mistakes_that_would_part_the_ranks_are_errors_on_all(job):
    first, second = job(2, make_mistakes).results
    assert first == second
    assert "'0.weight' is torch.float32 [2, 2] and frozen" in first["one rank freezes"]
    assert "at step 1" in first["a new layer"] and "'2.weight' differs" in first["a new layer"]
    assert "outside the GradientSum's module" in first["outside"]
    assert "step 0 of a module" in first["a skipped step"]
    assert "Subset that differs" in first["subset"]
    assert first["afterwards"] == 2
    assert "at step 0" in first["no broadcast"] and "'0.weight' differs" in first["no broadcast"]
    assert "same subset" not in first


def train_with_a_scaler():
    import torch

    import distinit

    dist = distinit.init(seed=1, seed_derivation="shared")
    data = torch.utils.data.TensorDataset(torch.randn(20, 2))
    data = distinit.torch.SeededDataset(dist, torch.utils.data.random_split(data, [16, 4])[0])
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)
    gradients = distinit.torch.GradientSum(dist, model, 2)
    before = distinit.fingerprint(model.state_dict())
    for step in range(8):
        for leaf in gradients.leaves(step):
            scaler.scale(model(data[2 * step + leaf][0]).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**12
    assert distinit.fingerprint(model.state_dict()) != before
    return [dist.seed, distinit.fingerprint(model.state_dict())]


@pytest.mark.slow
def test_shared_seeds_and_a_scaler_work_with_a_rank_that_has_no_leaf(job):
    [alone] = job(1, train_with_a_scaler).results
    outcome = job(3, train_with_a_scaler)
    assert outcome.results == [alone] * 3
    assert "Warning" not in outcome.err
