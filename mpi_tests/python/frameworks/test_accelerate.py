"""The usual loop of Accelerate."""

import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "docs/examples/with_accelerate.py"


def train(folder, name, resumed_name, variants, is_stock=False):
    """Trains into `folder/name`, and once more from a checkpoint in `folder/resumed_name`."""
    import accelerate
    import torch
    from accelerate.utils import FullyShardedDataParallelPlugin, set_seed
    from torch import nn
    from torch.utils.data import DataLoader, IterableDataset, TensorDataset

    import distinit.accelerate

    class Stream(IterableDataset):
        def __init__(self, samples):
            self.samples = samples

        def __iter__(self):
            return (self.samples[index] for index in range(len(self.samples)))

    class Drifting(nn.Module):
        """It writes to a buffer and to a plain attribute, as a codebook does."""

        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(6), persistent=False)
            self.scale = 1.0

        def forward(self, values):
            if self.training:
                self.centre.lerp_(values.detach().float().mean(0), 0.5)
                self.scale *= 0.99
            return (values - self.centre.clone()) * self.scale

    def run(variant, resumes):
        is_random = "fixed" not in variant
        options = {"gradient_accumulation_steps" if is_stock else "micro_batches": 4, "cpu": True}
        if "sharded" in variant:
            options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="size_based_wrap", min_num_params=25
            )
        options |= {"max_ranks": 3} if "max_ranks" in variant else {}
        options |= {"mixed_precision": "bf16"} if "bfloat16" in variant else {}
        accelerator = (accelerate if is_stock else distinit.accelerate).Accelerator(**options)
        set_seed(1)
        # An epoch has 10 batches, so its third step is short. So is its last batch.
        samples = TensorDataset(torch.randn(29, 5), torch.randint(3, (29,)))
        held_out = TensorDataset(torch.randn(20, 5), torch.randint(3, (20,)), torch.arange(20))
        layers = [nn.BatchNorm1d(6), nn.Dropout(0.2 * is_random), *[Drifting()] * is_random]
        model = nn.Sequential(nn.Linear(5, 6, bias=False), *layers, nn.Tanh(), nn.Linear(6, 3))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(samples, 3, shuffle=is_random)
        loader = DataLoader(Stream(samples), 3) if "stream" in variant else loader
        model, optimizer, scheduler, loader, evaluated = accelerator.prepare(
            model, optimizer, scheduler, loader, DataLoader(held_out, 3)
        )
        epochs, log = range(2), []
        if resumes:
            accelerator.load_state(f"{folder}/{resumed_name}/{variant}")
            epochs, loader = range(1, 2), accelerator.skip_first_batches(loader, 4)

        def step(inputs, labels):
            loss = nn.functional.cross_entropy(model(inputs), labels)
            counted = accelerator.gather_for_metrics(labels)
            accelerator.backward(loss)
            norm = accelerator.sync_gradients and accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return len(counted), norm

        for epoch in epochs:
            # In this variant, the model's mode does not show in advance that the loop trains.
            model.train("late" not in variant or resumes)
            count = 0
            for inputs, labels in loader:
                model.train()
                inputs = inputs + torch.randn_like(inputs) * is_random
                if "bare" in variant:
                    counted, norm = step(inputs, labels)
                else:
                    with accelerator.accumulate(model):
                        counted, norm = step(inputs, labels)
                count += counted
                if accelerator.sync_gradients:
                    rate, loss = scheduler.get_last_lr()[0], getattr(accelerator, "step_loss", 0)
                    log.append([count, norm.item(), rate, torch.rand(()).item() * is_random, loss])
                    count = 0
                    if (epoch, len(log)) == (1, 5):
                        accelerator.save_state(f"{folder}/{name}/{variant}")

            model.train("late" in variant)
            parts = []
            for inputs, labels, indices in evaluated:
                model.eval()
                with torch.no_grad():
                    loss = nn.functional.cross_entropy(model(inputs), labels)
                parts.append(accelerator.gather_for_metrics((loss.repeat(3), indices)))
            losses, indices = map(torch.cat, zip(*parts, strict=True))
            assert indices.tolist() == list(range(20))
            log.append([len(losses), losses.mean().item(), torch.rand(()).item() * is_random])
        return distinit.fingerprint(model.state_dict()), log

    passes = [False, True] if resumed_name else [False]
    return {variant: [run(variant, resumes) for resumes in passes] for variant in variants}


@pytest.mark.parametrize(
    ("variants", "layouts"),
    [
        (["plain", "late", "sharded"], [3]),
        pytest.param(
            ["plain", "late", "bare", "stream", "bfloat16", "sharded", "late sharded"],
            [2, 3, 4, "2+1", "2+3"],
            marks=pytest.mark.slow,
        ),
        pytest.param(["max_ranks", "late max_ranks"], [2, 3], marks=pytest.mark.slow),
    ],
)
def test_the_result_is_the_same_on_any_layout_and_across_a_resume(job, tmp_path, variants, layouts):
    [expected] = job(1, train, str(tmp_path), "1", "1", [*variants, "fixed"]).results
    for variant, ((weights, log), (resumed_weights, resumed_log)) in expected.items():
        assert (resumed_weights, resumed_log) == (weights, log[5:]), variant
        assert [entry[0] for entry in log] == [12, 12, 5, 20] * 2
        assert log[6][2] == pytest.approx(0.05 * 0.9**6)
    assert expected.pop("fixed")[0][0] != expected[variants[0]][0][0]
    for layout in layouts:
        for result in job(layout, train, str(tmp_path), f"on {layout}", "1", variants).results:
            for variant in variants:
                assert result[variant] == expected[variant], (layout, variant)


@pytest.mark.slow
def test_without_randomness_the_result_follows_that_of_stock_accelerate(job, tmp_path):
    [stock] = job(1, train, str(tmp_path), "stock", None, ["fixed"], True).results
    ours = job(3, train, str(tmp_path), "ours", None, ["fixed"]).results[0]
    for entry, expected in zip(ours["fixed"][0][1], stock["fixed"][0][1], strict=True):
        assert entry[:3] == pytest.approx(expected[:3], rel=1e-3)


@pytest.mark.slow
def test_the_example_gives_one_result_under_accelerate_launch_too(launch, run, on_mpich):
    starter = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", "--multi_gpu"]
    outcomes = [launch(layout, sys.executable, EXAMPLE) for layout in (1, 3, "2+3")]
    outcomes.append(run([*starter, "--num_processes", "3", EXAMPLE], variables=on_mpich))
    # Each host prints the lines once.
    [lines] = {frozenset(outcome.out.splitlines()) for outcome in outcomes}
    assert len(lines) == 5
    assert set(launch(1, sys.executable, EXAMPLE, "--seed", "2").out.splitlines()) != lines


def try_wrong_loops():
    from pathlib import Path

    import torch
    from accelerate.utils import ProjectConfiguration
    from torch.utils.data import DataLoader

    from distinit.accelerate import Accelerator

    def prepared(micro_batches=3, **options):
        accelerator = Accelerator(micro_batches=micro_batches, cpu=True, **options)
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return accelerator, *accelerator.prepare(model, optimizer, DataLoader(torch.rand(9, 2)))

    def loop(body, parts=None):
        accelerator, model, optimizer, loader = parts or prepared()
        for batch in loader:
            body(accelerator, model(batch).sum(), optimizer)

    def right(accelerator, loss, optimizer):
        accelerator.backward(loss)
        optimizer.step()

    def twice(accelerator, loss, _optimizer):
        accelerator.backward(loss, retain_graph=True)
        accelerator.backward(loss)

    def with_own_schedule(accelerator, loss, optimizer):
        right(accelerator, loss, optimizer)
        optimizer.param_groups[0]["lr"] /= 2

    def with_two_loaders():
        accelerator, model, optimizer, loader = prepared()
        other = accelerator.prepare(DataLoader(torch.rand(9, 2)))
        for first, second in zip(loader, other, strict=True):
            right(accelerator, model(first + second).sum(), optimizer)

    def resume(change=lambda _: None, micro_batches=3):
        loop(right, parts := prepared())
        change(parts[0].save_state("saved"))
        (parts := prepared(micro_batches))[0].load_state("saved")
        loop(right, parts)

    def with_slow_scheduler():
        parts = prepared()
        scheduler = torch.optim.lr_scheduler.StepLR(parts[2].optimizer, 100)
        loop(lambda *arguments: (right(*arguments), scheduler.step()), parts)

    def steps_after_resume(steps, moment, skipped=None):
        """Saves in or after a loop of that many steps, and counts those of the next pass."""
        accelerator, model, optimizer, loader = prepared()
        for index, batch in enumerate(loader, 1):
            right(accelerator, model(batch).sum(), optimizer)
            if index == 3 * steps:
                accelerator.save_state("saved")
                break
        if moment == "after":
            accelerator.save_state("saved")
        accelerator, model, optimizer, loader = parts = prepared()
        accelerator.load_state("saved")
        if skipped is not None:
            accelerator.skip_first_batches(loader, skipped)
        taken = []
        loop(lambda *arguments: taken.append(right(*arguments)), parts)
        return len(taken) // 3

    resumes = [(1, "in"), (1, "in", 1), (3, "in"), (3, "in", 9), (1, "after", 3), (1, "after", 0)]

    def keep_two():
        project = ProjectConfiguration("project", automatic_checkpoint_naming=True, total_limit=2)
        accelerator = prepared(project_config=project)[0]
        for _ in range(3):
            accelerator.save_state()
        accelerator.load_state()
        return sorted(folder.name for folder in Path("project/checkpoints").iterdir())

    return {
        "right": lambda: (loop(right), resume(), keep_two()),
        "resumed": lambda: [steps_after_resume(*case) for case in resumes],
        "called twice": lambda: loop(twice),
        "has not called accelerator.backward": lambda: loop(lambda *_: None),
        "do not accumulate by hand": lambda: loop(lambda owner, loss, _: owner.backward(loss)),
        "advanced within a step": lambda: loop(with_own_schedule),
        "prepare the scheduler": with_slow_scheduler,
        "had left its loop": lambda: steps_after_resume(1, "after"),
        "at the end of an epoch": lambda: steps_after_resume(3, "in", 2),
        "cannot take this float": lambda: loop(lambda owner, *_: owner.gather_for_metrics(1.0)),
        "before the backward pass": lambda: loop(lambda owner, loss, _: owner.gather(loss)),
        "two prepared loaders": with_two_loaders,
        "needs a batch of a prepared loader": lambda: prepared()[0].backward(torch.ones(())),
        "cannot skip 4 batches": lambda: (parts := prepared())[0].skip_first_batches(parts[3], 4),
        "has changed since": lambda: resume(lambda path: (path / "optimizer.bin").write_text("")),
        "micro_batches": lambda: resume(micro_batches=2),
        "contradicts": lambda: prepared(gradient_accumulation_steps=2),
        "DeepSpeed is not supported": lambda: prepared(deepspeed_plugin=object()),
    }


def test_a_loop_that_would_depend_on_the_layout_is_refused(job):
    [result] = job(None, try_wrong_loops, tries_cases=True).results
    assert result.pop("right") == [None, None, ["checkpoint_1", "checkpoint_2"]]
    assert result.pop("resumed") == [2, 2, 3, 0, 2, 3]
    for expected, message in result.items():
        assert expected in str(message)


def count_by_hand():
    import torch

    from distinit.accelerate import Accelerator

    accelerator = Accelerator(micro_batches=2, cpu=True)

    def total_of(samples):
        loader = accelerator.prepare(torch.utils.data.DataLoader(torch.ones(samples)))
        return accelerator.reduce(sum(loader)).item()

    return {"even": lambda: total_of(4), "uneven": lambda: total_of(5)}


@pytest.mark.slow
def test_a_total_that_includes_dummy_passes_is_refused(job):
    for result in job(2, count_by_hand, tries_cases=True).results:
        assert result["even"] == 4
        assert "may count some samples twice" in result["uneven"]
