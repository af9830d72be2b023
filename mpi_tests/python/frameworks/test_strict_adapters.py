"""Under Trainer and Lightning, a step and what it logs are right, or they are refused."""

import pytest


def make_cases(folder):
    """The script sets no hash seed, and filters warnings."""
    # isort: off
    import distinit.lightning
    import distinit.transformers

    # isort: on
    import copy
    import functools
    import itertools
    import json
    import os
    import warnings
    from pathlib import Path

    import lightning
    import torch
    import torch.distributed._functional_collectives as functional
    import torchmetrics
    import transformers
    from accelerate.utils import gather
    from torch import nn
    from torch.utils.data import DataLoader
    from torchmetrics.image.fid import FrechetInceptionDistance

    warnings.filterwarnings("ignore")
    lightning.seed_everything(5)
    torch.set_float32_matmul_precision("high")
    distinit.lightning.Strategy(4)
    dist = distinit.init()
    samples = [{"x": x, "number": number} for number, x in enumerate(torch.randn(32, 4))]

    class Distil(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.student = nn.Linear(4, 2)
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)
            self.mean, self.pearson = torchmetrics.MeanMetric(), torchmetrics.PearsonCorrCoef()
            self.best, self.seen = torchmetrics.MaxMetric(), []
            self.student.register_buffer("longest", torch.zeros(()), persistent=False)
            self.student.register_buffer("observed", torch.zeros(()))

        def forward(self, x, number):
            for old, new in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                old.data = old.data * 0.9 + new.data * 0.1 if self.training else old.data
            return {"loss": (self.student(x) - self.teacher(x.flip(1))).square().mean()}

        def training_step(self, batch):
            self.in_training(batch)
            return self(**batch)

        def validation_step(self, batch):
            self.seen.append(batch["x"].sum())
            self.in_validation(batch)

        def in_training(self, batch):
            pass

        in_validation = in_training

        def configure_optimizers(self):
            return torch.optim.SGD(self.student.parameters(), 0.5)

    def fit(*, count=4, size=2, shard=True, options=None, path=None, **methods):
        model = type("Changed", (Distil,), methods)()
        trainer = lightning.Trainer(
            strategy=distinit.lightning.Strategy(count, shard_evaluation=shard),
            **{"max_epochs": 1, "enable_checkpointing": False} | (options or {}),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
        trainer.fit(model, DataLoader(samples, size), DataLoader(samples, 4), ckpt_path=path)
        trainer.save_checkpoint(f"{folder}/last.ckpt")
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        return [distinit.fingerprint(model.state_dict()), trainer.global_step, metrics]

    def train(*, count=4, size=2, resume=None, **methods):
        arguments = transformers.TrainingArguments(
            f"{folder}/out", per_device_train_batch_size=size, save_strategy="epoch", seed=7
        )
        kind = type("Changed", (distinit.transformers.Trainer,), methods)
        kind(model := Distil(), arguments, train_dataset=samples, micro_batches=count).train(resume)
        return distinit.fingerprint(model.state_dict())

    def stop_at(sample):
        def look(self, batch):
            self.trainer.should_stop |= sample in batch["number"]

        return look

    def at_validation_end(work):
        return fit(on_validation_epoch_end=work)

    def with_loss(extra):
        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs)["loss"]
            extra(self, loss.detach())
            return loss

        return train(compute_loss=compute_loss)

    def update_pearson(self, batch):
        self.pearson.update(batch["x"][:, 0], batch["x"][:, 1])
        self.log("pearson", self.pearson)

    def keep_the_best(self):
        self.best.update(self.student.weight.sum())
        self.log("best", self.best.compute())

    def count_an_epoch(metric):
        def hook(self):
            metric.update(2**-20)
            self.log("epochs", metric.compute() * 2**20)

        return fit(on_train_epoch_end=hook)

    class Listed(torchmetrics.Metric):
        """Its `compute` fails on the state of one rank, which is still a list."""

        def __init__(self, summarize):
            super().__init__()
            self.add_state("values", [], dist_reduce_fx="cat")
            self.summarize = summarize

        def update(self, value):
            self.values.append(torch.tensor([value]))

        def compute(self):
            return self.summarize(self.values.flatten())

    def log_text(summarize):
        def hook(self):
            metric = Listed(lambda values: str(summarize(values).item()))
            metric.update(0.1)
            self.log("epochs", float(metric.compute()))

        return fit(on_train_epoch_end=hook)

    def compute_on_rank_zero_after_a_sync(_module):
        metric = torchmetrics.SumMetric(sync_on_compute=False)
        metric.update(dist.rank + 1)
        metric.sync()
        if dist.rank == 0:
            assert metric.compute() == dist.size * (dist.size + 1) / 2

    @functools.wraps(lightning.LightningModule.on_train_batch_start)
    def update_in_a_wrapped_hook(self, *_):
        self.mean.update(1)

    def restart_the_mean(self, batch):
        if 20 in batch["number"]:
            self.mean.reset()
        self.mean(batch["number"].float())
        self.mean.clone().reset()

    def log_on_rank_zero(self, batch):
        if self.trainer.is_global_zero:
            self.log("first", batch["number"][0].float(), rank_zero_only=True)

    def grow_a_cache(self, batch):
        self.student.longest = self.student.longest.maximum(batch["x"].max())
        self.log("longest", self.student.longest)

    def with_a_large_observer(model):
        model.student.observed = torch.zeros(65 << 18)

    def evaluate_with_an_observer(prepare=lambda _: None):
        prepare(model := Distil())
        model.register_forward_hook(lambda *_: model.student.observed.add_(1).dim() or None)
        arguments = transformers.TrainingArguments(f"{folder}/out")
        distinit.transformers.Trainer(model, arguments).evaluate(samples)

    def measure_one_batch():
        """Only rank 0 has a batch."""
        features = nn.Flatten()
        features.num_features = 4

        class Measured(Distil):
            def validation_step(self, batch):
                images = batch["x"].view(-1, 1, 2, 2)
                self.fid.update(images, real=True)
                self.fid.update(images * 2, real=False)
                self.rmse.update(images.repeat(1, 1, 2, 2), images.repeat(1, 1, 2, 2) * 2)

            def on_validation_epoch_end(self):
                self.seen = [self.fid.compute().item(), self.rmse.compute().item()]

        model = Measured()
        model.fid = FrechetInceptionDistance(features)
        model.rmse = torchmetrics.image.RootMeanSquaredErrorUsingSlidingWindow(2)
        trainer = lightning.Trainer(strategy=distinit.lightning.Strategy(1), barebones=True)
        trainer.validate(model, DataLoader(samples, 32), verbose=False)
        return model.seen

    def reduce_functionally(_self, loss):
        functional.all_reduce(loss, "sum", torch.distributed.group.WORLD).tolist()

    def use_stock_trainers():
        arguments = transformers.TrainingArguments(f"{folder}/out")
        kind = type("OtherTrainer", (transformers.Trainer,), {})
        for _ in range(2):
            kind(Distil(), arguments)

    def gather_keys(self, batch):
        numbers = self.all_gather(batch["number"].float(), sync_grads=True)
        self.log("gathered", float(numbers.numel()))

    def with_other_switches():
        try:
            fit(options={"benchmark": True})
        finally:
            torch.backends.cudnn.benchmark = False

    def without_a_private_name():
        name = "_track_num_input_tokens"
        stock = vars(transformers.Trainer)[name]
        delattr(transformers.Trainer, name)
        try:
            train()
        finally:
            setattr(transformers.Trainer, name, stock)

    class Spy(lightning.pytorch.callbacks.EarlyStopping):
        def on_train_epoch_end(self, *_):
            raise AssertionError("early stopping has read a value that differs between ranks")

    def resume_lightning():
        fit(size=4)
        fit(size=2, path=f"{folder}/last.ckpt", options={"max_epochs": 2})

    def resume_trainer():
        train(size=4)
        state = json.loads(Path(folder, "out/checkpoint-2/distinit_state.json").read_text())
        assert state["step"] == 0, "between two epochs, the samples do not show the size"
        train(size=2, resume=f"{folder}/out/checkpoint-2")

    ticks = itertools.count(dist.rank)
    cases = {
        "teacher under Lightning": fit,
        "teacher under Trainer": train,
        "stop in training": lambda: fit(in_training=stop_at(13)),
        "stop in validation": lambda: fit(in_validation=stop_at(5), options={"max_epochs": 3}),
        "rank_zero_only in training": lambda: fit(in_training=log_on_rank_zero),
        "unmergeable, not shared": lambda: fit(in_validation=update_pearson, shard=False),
        "a cache in validation": lambda: fit(in_validation=grow_a_cache, options={"max_epochs": 2}),
        "an observer under Lightning": lambda: fit(
            in_validation=lambda self, _: self.student.observed.add_(1)
        ),
        "an observer under Trainer": evaluate_with_an_observer,
        "a large observer under Lightning": lambda: fit(
            on_validation_start=with_a_large_observer,
            in_validation=lambda self, _: self.student.observed[-1:].add_(1),
        ),
        "a large observer under Trainer": lambda: evaluate_with_an_observer(with_a_large_observer),
        "FID with an idle rank": measure_one_batch,
        "a functional collective": lambda: with_loss(reduce_functionally),
        "stock trainers": use_stock_trainers,
        "order of a set": lambda: list({"a", "b", "c", "d", "e", "f", "g"}),
        "variables": lambda: [
            os.environ.get("FLASH_ATTENTION_DETERMINISTIC"),
            torch.get_float32_matmul_precision(),
            os.environ.get("NVIDIA_TF32_OVERRIDE"),
        ],
        "a time": lambda: fit(
            on_train_epoch_end=lambda self: self.log("time", next(ticks), rank_zero_only=True)
        ),
        "all_gather, one micro-batch a rank": lambda: fit(count=dist.size, in_training=gather_keys),
        "all_gather": lambda: fit(in_training=gather_keys),
        "accelerator.gather": lambda: with_loss(lambda self, loss: self.accelerator.gather(loss)),
        "Accelerate's gather": lambda: with_loss(lambda _, loss: gather(loss)),
        "benchmark": with_other_switches,
        "unmergeable": lambda: fit(in_validation=update_pearson),
        "rank_zero_only in validation": lambda: fit(in_validation=log_on_rank_zero),
        "metric in a hook": lambda: fit(on_train_batch_end=lambda self, *_: self.mean.update(1)),
        "metric in a wrapped hook": lambda: fit(on_train_batch_start=update_in_a_wrapped_hook),
        "metric after a validation": lambda: fit(
            on_train_batch_end=lambda *_: None,
            on_validation_epoch_end=keep_the_best,
            options={"max_epochs": 2},
        ),
        "a sum after an epoch": lambda: count_an_epoch(torchmetrics.SumMetric()),
        "a local sum after an epoch": lambda: count_an_epoch(
            torchmetrics.SumMetric(sync_on_compute=False)
        ),
        "a mean after an epoch": lambda: count_an_epoch(torchmetrics.MeanMetric()),
        "an own sum after an epoch": lambda: count_an_epoch(Listed(torch.sum)),
        "a sum as text": lambda: log_text(torch.sum),
        "a maximum as text": lambda: log_text(torch.max),
        # The second term stands for the rounding of a mean, which two ranks would not show.
        "a rounded mean": lambda: count_an_epoch(
            Listed(lambda values: values.mean() * (1 + len(values) * 2**-22))
        ),
        "an own sync": lambda: fit(on_train_epoch_end=compute_on_rank_zero_after_a_sync),
        "a reset in a step": lambda: fit(
            in_training=restart_the_mean,
            on_train_epoch_end=lambda self: self.log("mean", self.mean.compute()),
        ),
        "other batch size under Lightning": resume_lightning,
        "other batch size under Trainer": resume_trainer,
        "a private name is gone": without_a_private_name,
        "own share": lambda: at_validation_end(lambda self: self.log("own", sum(self.seen))),
        "averaged shares": lambda: at_validation_end(
            lambda self: self.log("own", sum(self.seen), sync_dist=True)
        ),
        "summed shares": lambda: at_validation_end(
            lambda self: self.log("own", sum(self.seen), sync_dist=True, reduce_fx="sum")
        ),
        "a summed total": lambda: at_validation_end(
            lambda self: self.log("total", 5.0, sync_dist=True, reduce_fx="sum")
        ),
        "gathered shares": lambda: at_validation_end(
            lambda self: self.all_gather(torch.stack(self.seen))
        ),
    }
    if dist.size > 1:
        cases["monitored share"] = lambda: fit(
            on_train_epoch_end=lambda self: self.log("own", float(dist.rank)),
            options={"callbacks": [Spy("own", strict=False, patience=9)]},
        )
    return cases


@pytest.fixture(scope="module")
def outcomes(job, tmp_path_factory):
    options = {"variables": {"PYTHONHASHSEED": None}, "tries_cases": True, "timeout": 600}
    return {
        ranks: job(ranks, make_cases, str(tmp_path_factory.mktemp("cases")), **options)
        for ranks in (1, 2)
    }


def on_all_ranks(outcomes, case):
    return [results[case] for outcome in outcomes.values() for results in outcome.results]


@pytest.mark.parametrize(
    "case",
    [
        "teacher under Lightning",
        "teacher under Trainer",
        "stop in training",
        "stop in validation",
        "rank_zero_only in training",
        "unmergeable, not shared",
        "a cache in validation",
        "FID with an idle rank",
        "metric after a validation",
        "a local sum after an epoch",
        "a mean after an epoch",
        "a maximum as text",
        "a rounded mean",
        "an own sync",
        "a reset in a step",
        "order of a set",
    ],
)
def test_the_result_is_the_same_on_any_layout(outcomes, case):
    first, *others = on_all_ranks(outcomes, case)
    assert "Error" not in str(first)
    assert others == [first] * 2


def test_the_results_are_the_right_ones(outcomes):
    results = outcomes[2].results[0]
    whole, stopped = results["teacher under Lightning"], results["stop in training"]
    assert (whole[1], stopped[1], results["stop in validation"][1]) == (4, 2, 4)
    assert stopped[0] != whole[0]
    assert results["rank_zero_only in training"][2] == {"first": 24}
    assert results["all_gather, one micro-batch a rank"][2] == {"gathered": 4}
    assert min(results["FID with an idle rank"]) > 0
    assert results["a reset in a step"][2] == {"mean": (20 + 31) / 2}
    assert results["a time"][2] == {"time": 0}


def test_flash_attention_is_deterministic_and_tf32_is_honoured(outcomes):
    assert on_all_ranks(outcomes, "variables") == [["1", "high", None]] * 3


@pytest.mark.parametrize(
    ("case", "fact"),
    [
        ("all_gather", "Start 4 ranks"),
        ("accelerator.gather", "accelerator.gather"),
        ("Accelerate's gather", "accelerator.gather"),
        ("an observer under Lightning", "buffer 'student.observed'"),
        ("an observer under Trainer", "buffer 'student.observed'"),
        ("a large observer under Lightning", "buffer 'student.observed'"),
        ("a large observer under Trainer", "buffer 'student.observed'"),
        ("a functional collective", "Start 4 ranks"),
        ("benchmark", "cudnn.benchmark"),
        ("unmergeable", "'pearson' (PearsonCorrCoef)"),
        ("rank_zero_only in validation", "'first' is logged with rank_zero_only"),
        ("metric in a hook", "'mean' is updated in on_train_batch_end"),
        ("metric in a wrapped hook", "'mean' is updated in on_train_batch_start"),
        ("other batch size under Lightning", "batch_size was '4'"),
        ("other batch size under Trainer", "batch_size was '4'"),
        ("a private name is gone", "transformers 5.27"),
    ],
)
def test_a_mistake_is_refused_on_any_layout(outcomes, case, fact):
    for result in on_all_ranks(outcomes, case):
        assert str(result).startswith("Error: ") and fact in result, result


@pytest.mark.parametrize(
    "case",
    [
        "own share",
        "averaged shares",
        "summed shares",
        "a summed total",
        "gathered shares",
        "monitored share",
    ],
)
def test_a_value_from_one_ranks_share_is_refused(outcomes, case):
    for results in outcomes[2].results:
        assert str(results[case]).startswith("Error: ") and "shard_evaluation" in results[case]
    assert "Error" not in str(outcomes[1].results[0].get(case))


def test_a_metric_that_would_count_an_update_once_for_each_rank_is_refused(outcomes):
    for results in outcomes[2].results:
        assert "SumMetric" in results["a sum after an epoch"]
        for case in ("a sum after an epoch", "an own sum after an epoch", "a sum as text"):
            assert "sync_on_compute=False" in results[case]
    assert outcomes[1].results[0]["a sum after an epoch"][2] == {"epochs": 1}


def test_rank_zero_says_once_what_it_trains_with(outcomes):
    lines = [line for line in outcomes[2].err.splitlines() if "distinit: training on" in line]
    start = "distinit: training on 2 ranks: 4 micro-batches a step, global batch 8 (4 x 2), seed"
    assert lines[:2] == [f"{start} 5", f"{start} 7"]


def test_one_line_says_that_a_stock_trainer_does_not_use_distinit(outcomes):
    for outcome in outcomes.values():
        [line] = [line for line in outcome.err.splitlines() if "not in use" in line]
        assert "distinit.transformers.Trainer and OtherTrainer" in line
