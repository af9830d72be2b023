"""Against real Lightning, with small models. Importing it is slow, so each job runs several."""

import json

import pytest


def run_all(folder, resumed, workers):
    """With `resumed`, the folder of another job, it also goes on from that one's checkpoints."""
    from pathlib import Path

    import lightning
    import pytest
    import torch
    import torchmetrics
    from lightning.pytorch import callbacks, loggers, plugins
    from torch import nn
    from torch.utils.data import DataLoader

    import distinit.lightning

    lightning.seed_everything(3)
    samples = [(torch.randn(2, 3), index % 3, index) for index in range(35)]

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (samples[index] for index in torch.randperm(23))

    class Model(lightning.LightningModule):
        def __init__(self, noise=0.2):
            super().__init__()
            torch.manual_seed(0)
            layers = [nn.BatchNorm1d(2), nn.Flatten(), nn.Dropout(noise), nn.Linear(6, 3)]
            self.net, self.noise = nn.Sequential(*layers), noise
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            kinds = (torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC)
            self.scores = torchmetrics.MetricCollection(
                [kind("multiclass", num_classes=3, average="macro") for kind in kinds]
            )
            self.mean, self.losses = torchmetrics.MeanMetric(), []

        def on_after_batch_transfer(self, batch, _index):
            return [batch[0] + self.noise * torch.randn_like(batch[0]), *batch[1:]]

        def training_step(self, batch, _index):
            logits = self.net(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.accuracy(logits, batch[1])
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            self.log("accuracy", self.accuracy, on_epoch=True)
            return {"loss": loss, "targets": batch[1]}

        def on_train_batch_end(self, outputs, batch, _index):
            assert torch.equal(outputs["targets"], batch[1])

        def on_train_batch_start(self, batch, _index):
            self.net[-1].bias.data[0] += self.noise * batch[0].mean()

        def on_before_optimizer_step(self, _optimizer):
            self.net[-1].bias.grad += self.noise * 0.01 * torch.randn(3)

        def validation_step(self, batch, _index, dataloader_idx=0):
            logits = self.net(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.scores.update(logits.float(), batch[1])
            self.mean.update(loss)
            self.log("val_loss", loss)
            self.log("ids", (2.0 ** (batch[2] - 23)).sum(), reduce_fx="sum")

        def on_validation_epoch_end(self):
            self.log_dict({**self.scores.compute(), "mean": self.mean.compute()}, sync_dist=True)
            self.scores.reset()
            self.mean.reset()

        def test_step(self, batch, _index):
            self.losses.append(self.net(batch[0]).sum())

        def on_test_epoch_end(self):
            self.log("listed", sum(self.losses))

        def predict_step(self, batch):
            return self.net(batch[0]).tolist()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1)
            on_plateau = {"scheduler": plateau, "monitor": "val_loss", "strict": False}
            # Stock Lightning loses one of its steps when it resumes.
            schedulers = [{"scheduler": scheduler, "interval": "step"}, on_plateau]
            return [optimizer], schedulers if self.noise else schedulers[:1]

    class Memory(loggers.Logger):
        name = version = "memory"

        def log_metrics(self, metrics, step):
            self.rows.append({"step": step, **metrics})

        def log_hyperparams(self, *_):
            self.rows = []

    def trainer_of(name="", shard_evaluation=True, **options):
        logger = Memory()
        logger.rows = []
        saves = [
            callbacks.ModelCheckpoint(Path(folder, name), pattern, save_top_k=-1, **when)
            for pattern, when in [
                ("{step}", {"every_n_train_steps": 1}),
                ("{epoch}", {"save_on_train_epoch_end": True}),
                ("validated-{epoch}", {"save_on_train_epoch_end": False, "every_n_epochs": 2}),
            ]
        ]
        defaults = {
            "strategy": distinit.lightning.Strategy(5, shard_evaluation=shard_evaluation),
            "max_epochs": 3,
            "gradient_clip_val": 0.5,
            "log_every_n_steps": 1,
            "logger": logger,
            "callbacks": saves if name else [],
            "enable_checkpointing": bool(name),
            "enable_model_summary": False,
            "enable_progress_bar": False,
        }
        return lightning.Trainer(**defaults | options)

    held_out = DataLoader(samples[23:], 5)

    def outcome(trainer, data=None, checkpoint=None, noise=0.2, validation=held_out):
        model = Model(noise)
        if data is None:
            data = DataLoader(samples[:23], 2, shuffle=noise > 0, num_workers=workers)
        trainer.fit(model, data, validation, ckpt_path=checkpoint)
        return [distinit.fingerprint(model.state_dict()), trainer.logger.rows]

    def half():
        return plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**19))

    stream = DataLoader(Stream(), 2)
    stopped = trainer_of(max_steps=4)
    outcome(stopped)
    stopped.save_checkpoint(f"{folder}/full/stopped.ckpt")
    results = {
        "full": outcome(trainer_of("full")),
        "stream": outcome(trainer_of("stream"), stream),
        "float16": outcome(trainer_of("float16", plugins=half())),
        "limited": outcome(
            trainer_of(limit_train_batches=2, limit_val_batches=2, precision="bf16-mixed"),
            validation=[held_out, DataLoader(samples[23:], 1)],
        ),
        "plain": outcome(trainer_of("plain"), noise=0),
        "predictions": trainer_of().predict(Model(), DataLoader(samples, 4)),
        "validated": trainer_of().validate(Model(), [held_out] * 2, verbose=False),
        "listed": trainer_of(shard_evaluation=False).test(Model(), held_out, verbose=False),
    }
    dist = distinit.init()
    if resumed:
        for name in ("step=2", "step=3", "step=4", "epoch=0", "validated-epoch=1", "stopped"):
            for limits in ({}, {"max_steps": 9}):
                again = outcome(trainer_of(**limits), checkpoint=f"{resumed}/full/{name}.ckpt")
                assert again[0] == results["full"][0], (name, limits)
                assert again[1][-2:] == results["full"][1][-2:] or name == "step=4", (name, limits)
        again = outcome(trainer_of(), stream, f"{resumed}/stream/step=5.ckpt")
        assert again[0] == results["stream"][0]
        again = outcome(trainer_of(plugins=half()), checkpoint=f"{resumed}/float16/step=5.ckpt")
        assert again[0] == results["float16"][0]
        with pytest.raises(distinit.Error, match="'listed' differs"):
            trainer_of().test(Model(), held_out, verbose=False)
    else:
        stock = {"strategy": "auto", "accumulate_grad_batches": 5}
        results["stock"] = outcome(trainer_of(**stock), noise=0)
        opened = trainer_of(**stock)
        results["opened"] = outcome(opened, checkpoint=f"{folder}/plain/epoch=0.ckpt", noise=0)
        lightning.seed_everything(4)
        results["seed"] = outcome(trainer_of())

    model, trainer = Model(), trainer_of()
    model.on_predict_start = model.net[2].train
    first, second = (trainer.predict(model, held_out) for _ in range(2))
    assert first != second
    assert (stopped.is_global_zero, stopped.world_size) == (dist.rank == 0, dist.size)
    assert stopped.lightning_module.all_gather(dist.rank).tolist() == [*range(dist.size)]

    def refused(message, data=held_out, trainer=None, **attributes):
        model = type("Changed", (Model,), attributes)()
        with pytest.raises(distinit.Error, match=message):
            (trainer or trainer_of()).fit(model, data)

    refused("accumulate_grad_batches=2 is not", trainer=trainer_of(accumulate_grad_batches=2))
    refused("sync_batchnorm is not", trainer=trainer_of(sync_batchnorm=True))
    refused("collection of training", [held_out, held_out])
    refused("manual", trainer=trainer_of(gradient_clip_val=None), automatic_optimization=False)
    refused("changing the batch", on_train_batch_start=lambda _, batch, __: batch[0].mul_(2).dim())
    full = DataLoader(samples, 2)
    refused(
        "all_gather was called inside",
        full,
        training_step=lambda self, batch: self.all_gather(batch),
    )
    return results


@pytest.fixture(scope="module")
def jobs(job, tmp_path_factory):
    first, second = tmp_path_factory.mktemp("alone"), tmp_path_factory.mktemp("shared")
    alone = job(1, run_all, str(first), None, 1, variables={"DISTINIT_TRACE": first})
    return alone, job("2+1", run_all, str(second), str(first), 0), first


@pytest.mark.parametrize(
    "name", ["full", "stream", "float16", "limited", "plain", "predictions", "validated", "listed"]
)
def test_weights_logs_and_metrics_are_the_same_on_any_layout(jobs, name):
    alone, shared, _ = jobs
    assert [results[name] for results in shared.results] == [alone.results[0][name]] * 3


def test_another_seed_gives_another_model_and_nothing_warns(jobs):
    alone, shared, _ = jobs
    assert alone.results[0]["seed"][0] != alone.results[0]["full"][0]
    assert "DistinitWarning" not in alone.err + shared.err


def test_without_noise_the_epochs_follow_stock_lightning_which_opens_ours(jobs):
    plain, stock, opened = (
        [row for row in jobs[0].results[0][name][1] if "loss_step" not in row]
        for name in ("plain", "stock", "opened")
    )
    assert plain == [pytest.approx(row, rel=1e-4) for row in stock]
    assert opened == [pytest.approx(row, rel=1e-4) for row in stock[2:]]


def test_validation_counts_each_sample_once(jobs):
    rows = jobs[1].results[0]["full"][1]
    assert [row["ids"] for row in rows if "ids" in row] == [2**12 - 1] * 3


def test_a_trace_is_written(jobs):
    lines = [json.loads(line) for line in (jobs[2] / "trace.jsonl").read_text().splitlines()]
    kinds = {line["name"].partition("/")[0] for line in lines if line["type"] == "tensor"}
    assert kinds == {"batch", "loss", "gradients", "weights"}
