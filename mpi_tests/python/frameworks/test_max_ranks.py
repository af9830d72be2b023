"""`max_ranks`, with which runs of micro-batches accumulate in place, and a step's other savings."""

import pytest


def own_loops():
    import torch
    from torch.utils.data import DataLoader

    import distinit
    import distinit.torch
    from distinit.torch import GradientSum, StepLoader

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    samples = torch.randn(38, 6) * torch.randn(38, 1).mul(3).exp()

    def new_model(dtype=torch.float32):
        torch.manual_seed(0)
        layers = torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1)
        return torch.nn.Sequential(*layers).to(dtype)

    def backward(model, leaf):
        # Only one micro-batch uses the first bias.
        hidden = samples[leaf].to(model[0].weight.dtype) @ model[0].weight.T
        model[1:](hidden + model[0].bias if leaf == 3 else hidden).square().sum().backward()

    def summed(max_ranks, dtype=torch.float32):
        model = new_model(dtype)
        total = GradientSum(dist, model, 8, overlap=True, max_ranks=max_ranks)
        for step in range(3):
            for leaf in total.leaves(step, stream=""):
                backward(model, leaf)
        return distinit.fingerprint([parameter.grad for parameter in model.parameters()])

    def by_hand(runs, dtype=torch.float32):
        """Plain accumulation within each run, and the runs added from left to right."""
        model, totals = new_model(dtype), None
        for run in runs:
            model.zero_grad()
            for leaf in run:
                backward(model, leaf)
            own = [
                torch.zeros_like(item) if item.grad is None else item.grad
                for item in model.parameters()
            ]
            totals = own if totals is None else list(map(torch.add, totals, own))
        return distinit.fingerprint(totals)

    def train(stop=None, loader_max_ranks=3, resumed_max_ranks=3):
        """The epoch's last step has 3 of its 8 micro-batches."""
        model = torch.nn.Sequential(new_model(), torch.nn.BatchNorm1d(1), torch.nn.Dropout(0.2))
        optimizer = torch.optim.AdamW(model.parameters())
        loader = DataLoader(samples, 2, shuffle=True)
        steps = StepLoader(dist, loader, 8, max_ranks=loader_max_ranks)
        total = GradientSum(dist, model, 8, max_ranks=3)
        while steps.state_dict()["number"] < 5:
            for step in steps:
                for batch in total.micro_batches(step, stream=""):
                    model(batch).sin().mean().backward()
                optimizer.step()
                if step.number == stop:
                    state, steps = (
                        steps.state_dict(),
                        StepLoader(dist, loader, 8, max_ranks=resumed_max_ranks),
                    )
                    steps.load_state_dict(state)
                    break
        return distinit.fingerprint(model.state_dict())

    def with_batch_sampler():
        sampler = distinit.Sampler(dist, 38, 8, leaves=8)
        batches = distinit.torch.BatchSampler(dist, sampler, 2)
        return len(batches), list(
            GradientSum(dist, new_model(), sampler, max_ranks=2).leaves(0, stream="")
        )

    def with_collective():
        for _ in GradientSum(dist, new_model(), max(dist.size, 2), max_ranks=1).leaves(
            0, stream=""
        ):
            distinit.allreduce_sum(dist, torch.ones(1))

    def shared_gradients():
        """One rank keeps autograd's own gradients, but none that shares its memory."""
        model = torch.nn.ParameterList(torch.zeros(4) for _ in range(4))
        total, held, array = GradientSum(dist, model, 1), torch.ones(4), torch.ones(4).numpy()
        for step in range(4):
            for _ in total.leaves(step, stream=""):
                for parameter in model:
                    parameter.grad = torch.ones(4)
                if step == 2:
                    model[0].grad, model[1].grad = held, model[2].grad.view(4)
                if step == 3:
                    model[3].grad = torch.from_numpy(array)
            for parameter in model:
                parameter.grad.mul_(2)
            assert all(parameter.grad.tolist() == [2] * 4 for parameter in model)
        return held.tolist() + array.tolist()

    def odd_gradients():
        """NaNs with a sign or a payload, and a dimension of length 1 with an unusual stride."""
        weight = torch.zeros(2, 4, 1, 1).to(memory_format=torch.channels_last)
        model = torch.nn.ParameterList([weight, torch.zeros(2, dtype=torch.bfloat16)])
        total = GradientSum(dist, model, 1)
        for step in range(2):
            for _ in total.leaves(step, stream=""):
                model[0].grad = torch.full_like(weight, -1, dtype=torch.int32).view(torch.float32)
                model[1].grad = torch.tensor([0x7FC3, 5], dtype=torch.int16).view(torch.bfloat16)
        bits = (
            model[0].grad.view(torch.int32).max().item(),
            *model[1].grad.view(torch.int16).tolist(),
        )
        return [*bits, model[0].grad.stride() == weight.stride()]

    def with_tensor_momentum():
        layer = torch.nn.BatchNorm1d(6, momentum=torch.tensor(0.5))
        plain, total = torch.nn.BatchNorm1d(6, momentum=0.5), GradientSum(dist, layer, 2)
        for step in range(3):
            for leaf in total.leaves(step, stream=""):
                layer(samples[leaf : leaf + 9]).sum().backward()
            for leaf in range(2):
                plain(samples[leaf : leaf + 9])
            plain.momentum = layer.momentum.mul_(0.5).item()
        return torch.allclose(layer.running_mean, plain.running_mean)

    def with_other_counts():
        return list(GradientSum(dist, new_model(), 4 + dist.rank, max_ranks=2).leaves(0, stream=""))

    return {
        "odd gradients": odd_gradients,
        "tensor momentum": with_tensor_momentum,
        "other counts": with_other_counts,
        "one run": lambda: [summed(1), by_hand([range(8)])],
        "one run of bfloat16": lambda: [
            summed(1, torch.bfloat16),
            by_hand([range(8)], torch.bfloat16),
        ],
        "three runs": lambda: [summed(3), by_hand([range(3), range(3, 6), range(6, 8)])],
        "a run for each": lambda: [summed(8), summed(100), summed(None)],
        "own leaves": lambda: list(GradientSum(dist, new_model(), 8, max_ranks=3).my_leaves()),
        "trained": lambda: [train(), train(stop=1), train(stop=2)],
        "other loader": lambda: train(loader_max_ranks=None),
        "other resume": lambda: train(stop=1, resumed_max_ranks=4),
        "zero": lambda: summed(0),
        "true": lambda: summed(True),
        "batch sampler": with_batch_sampler,
        "shared gradients": shared_gradients,
        "fills new memory": lambda: torch.utils.deterministic.fill_uninitialized_memory,
        **({"collective": with_collective} if dist.size == 1 else {}),
    }


@pytest.fixture(scope="module")
def on_one_rank(job):
    return job(1, own_loops, tries_cases=True).results[0]


def test_runs_accumulate_as_plain_pytorch_does(on_one_rank):
    sums = [
        on_one_rank[name]
        for name in ("one run", "one run of bfloat16", "three runs", "a run for each")
    ]
    assert [len(set(fingerprints)) for fingerprints in sums] == [1] * 4
    assert len({fingerprints[0] for fingerprints in sums}) == 4


def test_a_resume_gives_the_same_bits(on_one_rank):
    assert len(set(on_one_rank["trained"])) == 1


@pytest.mark.parametrize(
    ("layout", "leaves"),
    [
        ("1+1", [[0, 1, 2, 3, 4, 5], [6, 7]]),
        pytest.param("3", [[0, 1, 2], [3, 4, 5], [6, 7]], marks=pytest.mark.slow),
        pytest.param("2+2", [[0, 1, 2], [3, 4, 5], [6, 7], []], marks=pytest.mark.slow),
    ],
)
def test_the_bits_do_not_follow_the_layout(job, on_one_rank, layout, leaves):
    outcome = job(layout, own_loops, tries_cases=True)
    assert [results["own leaves"] for results in outcome.results] == leaves
    for results in outcome.results:
        for name in ("one run", "one run of bfloat16", "three runs", "a run for each", "trained"):
            assert results[name] == on_one_rank[name]
        assert results["odd gradients"] == on_one_rank["odd gradients"]
        assert "with 5 micro-batches" in results["other counts"]
    assert (
        f"with max_ranks=1, {len(leaves) - 1} of the {len(leaves)} ranks have nothing"
        in outcome.err
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("other loader", "the StepLoader has max_ranks=None, and this GradientSum has max_ranks=3"),
        ("other resume", "the checkpoint was made with max_ranks=3, not 4"),
        ("zero", "max_ranks cannot be 0"),
        ("true", "max_ranks cannot be True"),
        ("batch sampler", "with max_ranks in runs"),
        ("collective", "but with max_ranks=1 a rank has several"),
    ],
)
def test_what_would_be_wrong_is_refused(on_one_rank, case, message):
    assert message in on_one_rank[case]


def test_a_gradient_that_shares_its_memory_is_copied(on_one_rank):
    assert on_one_rank["shared gradients"] == [1] * 8


def test_one_rank_leaves_the_nans_and_strides_of_a_sum(on_one_rank):
    assert on_one_rank["odd gradients"] == [0x7FC00000, 0x7FC0, 5, True]


def test_a_momentum_that_changes_in_place_is_followed(on_one_rank):
    assert on_one_rank["tensor momentum"] is True


def test_deterministic_does_not_fill_new_memory(on_one_rank):
    assert on_one_rank["fills new memory"] is False


def under_adapters():
    import lightning
    import torch
    import transformers

    import distinit

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    samples = [{"x": x, "labels": x.sum(0, True)} for x in torch.randn(60, 4)]
    exchanges = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(
                torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
            )

        def forward(self, x, labels):
            return {"loss": (self.net(x) - labels).square().mean()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Counter(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            exchanges.append(distinit._core.collective_count(dist))

    def under_trainer(max_ranks, resume=None, save_steps=2):
        arguments = transformers.TrainingArguments(
            f"out-{max_ranks}",
            per_device_train_batch_size=1,
            max_steps=5,
            save_steps=save_steps,
            learning_rate=0.3,
        )
        options = {"train_dataset": samples, "micro_batches": 7, "max_ranks": max_ranks}
        distinit.transformers.Trainer(
            model := Model(), arguments, callbacks=[Counter()], **options
        ).train(resume)
        return distinit.fingerprint(model.state_dict())

    def under_lightning(max_ranks, resume=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            f"saved-{max_ranks}", "{step}", every_n_train_steps=2, save_top_k=-1
        )
        strategy = distinit.lightning.Strategy(7, max_ranks=max_ranks)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(strategy=strategy, max_steps=5, callbacks=[saving], **quiet)
        trainer.fit(
            model := Model(), torch.utils.data.DataLoader(samples, shuffle=True), ckpt_path=resume
        )
        return distinit.fingerprint(model.state_dict())

    def with_own_train_method():
        """Its `train()` unfreezes a layer, which must happen before a step and on every rank."""

        class Thawing(Model):
            def train(self, mode=True):
                self.net[0].requires_grad_(len(exchanges) >= 2)
                return super().train(mode)

        exchanges.clear()
        arguments = transformers.TrainingArguments("thawed", max_steps=4, save_strategy="no")
        options = {"train_dataset": samples, "micro_batches": 1, "callbacks": [Counter()]}
        distinit.transformers.Trainer(model := Thawing(), arguments, **options).train()
        return not model.net[0].weight.equal(Model().net[0].weight)

    def exchanges_of_a_step():
        under_trainer(None, save_steps=100)
        return exchanges[-1] - exchanges[-2]

    return {
        "trainer": lambda: [
            under_trainer(2),
            under_trainer(2, "out-2/checkpoint-2"),
            under_trainer(None),
        ],
        "lightning": lambda: [
            under_lightning(2),
            under_lightning(2, "saved-2/step=2.ckpt"),
            under_lightning(None),
        ],
        "trainer's other resume": lambda: under_trainer(2, "out-None/checkpoint-2"),
        "lightning's other resume": lambda: under_lightning(None, "saved-2/step=2.ckpt"),
        "exchanges": exchanges_of_a_step,
        "own train": with_own_train_method,
    }


@pytest.fixture(scope="module")
def adapters_on_two_ranks(job):
    return job(2, under_adapters, tries_cases=True).results[0]


@pytest.mark.parametrize("adapter", ["trainer", "lightning"])
def test_the_adapters_keep_max_ranks_across_a_resume(adapters_on_two_ranks, adapter):
    unbroken, resumed, by_default = adapters_on_two_ranks[adapter]
    assert unbroken == resumed != by_default
    assert "max_ranks" in adapters_on_two_ranks[f"{adapter}'s other resume"]


def test_a_models_own_train_method_runs_before_each_step(adapters_on_two_ranks):
    assert adapters_on_two_ranks["own train"] is True


def test_a_trainer_step_makes_two_exchanges_besides_the_sum(adapters_on_two_ranks):
    assert adapters_on_two_ranks["exchanges"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["1", "2+1"])
def test_the_adapters_bits_do_not_follow_the_layout(job, adapters_on_two_ranks, layout):
    for results in job(layout, under_adapters, tries_cases=True).results:
        for adapter in ("trainer", "lightning"):
            assert results[adapter] == adapters_on_two_ranks[adapter]
