"""Lightning saves on one rank, and resumes on two as if it had never stopped."""

import pytest


def save_or_resume(root):
    import gc
    import os
    import signal
    import sys
    import time
    from pathlib import Path
    from unittest import mock

    import lightning
    import torch
    import torchmetrics
    from lightning.pytorch.callbacks import (
        EarlyStopping,
        EMAWeightAveraging,
        LearningRateFinder,
        ModelCheckpoint,
        StochasticWeightAveraging,
    )
    from lightning.pytorch.plugins import AsyncCheckpointIO

    import distinit
    import distinit.lightning

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    samples = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
    os.chdir(root)
    # The framework collects garbage at each start, which would walk all that was imported.
    gc.freeze()

    class Module(lightning.LightningModule):
        """Its learning rate follows the totals of each epoch, so they reach the weights."""

        def __init__(self):
            super().__init__()
            self.layer, self.noise = torch.nn.Linear(4, 1), torch.nn.Dropout(0.2)
            self.register_buffer("center", torch.zeros(4), persistent=False)
            self.temperature = 1.0
            self.logged, self.by_hand = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
            self.validated = torchmetrics.MeanMetric()

        def loss(self, x):
            return (self.layer(x - self.center) / self.temperature - x.sum(1, True)).square().mean()

        def training_step(self, x):
            loss = self.loss(self.noise(x))
            self.center.lerp_(x.mean(0), 0.1)
            self.logged(loss)
            self.by_hand(loss)
            self.log("mean", loss, on_epoch=True)
            self.log("largest", loss, on_step=False, on_epoch=True, reduce_fx=max)
            self.log("logged", self.logged, on_step=False, on_epoch=True)
            return loss

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.noise.eval()

        def on_before_optimizer_step(self, _optimizer):
            norm = self.layer.weight.grad.norm()
            self.log("norm", norm, on_step=False, on_epoch=True, batch_size=1)

        def on_train_batch_end(self, *_):
            self.center *= 0.9

        def validation_step(self, x):
            self.validated(self.loss(x))
            self.log("validated", self.validated)

        def on_validation_end(self):
            self.layer.weight.data *= 0.9

        def on_train_epoch_end(self):
            values = self.trainer.callback_metrics
            totals = [
                values[name] for name in ("mean_epoch", "largest", "logged", "norm", "validated")
            ]
            total = sum(totals) + self.by_hand.compute()
            self.by_hand.reset()
            self.temperature = 1 + 1 / total.item()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.05)

    def fit(name, path=None, *, make=Module, callbacks=list, saving=None, seed=0, **options):
        torch.manual_seed(seed)
        saving = saving or {"every_n_train_steps": 1}
        saver = ModelCheckpoint(name, "{step}", save_top_k=-1, **saving)
        trainer = lightning.Trainer(
            strategy=distinit.lightning.Strategy(3),
            callbacks=[*callbacks(), saver],
            default_root_dir=name,
            **{"max_epochs": 3, "logger": False, "num_sanity_val_steps": 0, **options},
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        training = torch.utils.data.DataLoader(samples[:18], 2, shuffle=True)
        validation = torch.utils.data.DataLoader(samples[18:], 2)
        trainer.fit(module := make(), training, validation, ckpt_path=path)
        started_from = trainer.ckpt_path and Path(trainer.ckpt_path).name
        return [distinit.fingerprint(module.state_dict()), trainer.global_step], started_from

    def stopping():
        return [EarlyStopping("validated", min_delta=99, patience=1)]

    after_validation = {"save_on_train_epoch_end": False}
    after_epoch = {"saving": {"save_on_train_epoch_end": True}}
    # An epoch has three steps. Each run is resumed from the listed ones.
    runs = {
        "steps": ((1, 3, 5), {}),
        "averaging": ((5,), {"callbacks": lambda: [StochasticWeightAveraging(0.01, 2)]}),
        "finished SWA": (
            (9,),
            {"callbacks": lambda: [StochasticWeightAveraging(0.01, 2)], **after_epoch},
        ),
        "finished EMA": (
            (6, 9),
            {"callbacks": lambda: [EMAWeightAveraging(decay=0.5)], **after_epoch},
        ),
        "validations": ((3, 6), {"saving": after_validation}),
        "validations within epochs": (
            (2, 5),
            {"saving": after_validation, "val_check_interval": 2},
        ),
        "epochs": ((3, 6), after_epoch),
        "early stopping": ((3, 6), {"saving": {"every_n_epochs": 1}, "callbacks": stopping}),
        "float64": ((2,), {"precision": "64-true"}),
    }

    class Reinitialising(Module):
        def on_train_start(self):
            torch.nn.init.zeros_(self.layer.bias)

    class Signalled(Module):
        def on_train_batch_start(self, *_):
            if self.global_step == 1:
                signal.raise_signal(signal.SIGUSR1)

    class Clocked(Module):
        def on_train_start(self):
            self.started = time.time()

        def on_train_end(self):
            starts.append(self.started)

    starts = []

    def with_a_clock():
        fit("clock", make=Clocked, max_epochs=1)
        fit("clock", "clock/step=2.ckpt", make=Clocked, max_epochs=1)
        return starts

    class Scored(Module):
        def on_train_epoch_end(self):
            self.log("score", [3.0, 1.0, 2.0][self.current_epoch])
            self.log("other score", [3.0, 1.0, 2.0][self.current_epoch])

    def best_of_two_savers(path=None):
        name, best = f"two savers {dist.size}", ModelCheckpoint("best", monitor="score")
        periodic = ModelCheckpoint(name, "{step}", save_top_k=-1)
        savers = {"callbacks": lambda: [periodic, best], "saving": {"every_n_train_steps": 99}}
        fit("unused", path, make=Scored, **savers)
        return best.best_model_score.item()

    def best_of_the_second_monitor(path=None):
        first = ModelCheckpoint("first", "{step}", monitor="score")
        second = ModelCheckpoint("second", monitor="other score")
        savers = {"callbacks": lambda: [first, second], "saving": {"every_n_train_steps": 99}}
        fit("unused", path, make=Scored, **savers)
        return second.best_model_score.item()

    def with_a_tuner(path):
        def tuner():
            return [LearningRateFinder(num_training_steps=2, update_attr=False)]

        return fit("tuned", path, make=Scored, callbacks=tuner, max_epochs=2)[0]

    def whole_files_at_each_write():
        stock, counts = torch.save, []

        def save_late(value, file, **options):
            if "state_dict" in value:
                time.sleep(0.2)
                counts.append(len(list(Path("async").glob("*.ckpt"))))
            stock(value, file, **options)

        newest = ModelCheckpoint("async", every_n_train_steps=1)
        options = {"callbacks": lambda: [newest], "saving": {"every_n_train_steps": 99}}
        with mock.patch("torch.save", save_late):
            fit("unused", plugins=[AsyncCheckpointIO()], max_epochs=1, **options)
        return counts

    def preempted():
        try:
            with mock.patch.dict(os.environ, SLURM_JOB_ID="7"):
                fit("slurm", make=Signalled)
        except SystemExit as stop:
            return stop.code

    def under_slurm(job, restarts):
        slurm = {"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "train", "SLURM_NTASKS_PER_NODE": "2"}
        with mock.patch.dict(os.environ, slurm, SLURM_JOB_ID=job, SLURM_RESTART_COUNT=restarts):
            return fit("slurm")

    def is_written_in_place():
        """Whether a save has opened the file that it replaces, which a kill would then tear."""
        opened = []
        sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
        # A rename from the temporary folder fails like this if that is on another disk.
        with mock.patch("shutil.os.rename", side_effect=OSError(18, "cross-device link")):
            fit("whole", max_steps=1, limit_val_batches=3, val_check_interval=1)
        [file] = Path("whole").absolute().iterdir()
        return str(file) in opened, file.name

    if dist.size == 1:
        cases = {
            name: lambda n=name, o=options: fit(n, **o)[0] for name, (_, options) in runs.items()
        }
        cases |= {
            "another seed": lambda: fit("another seed", seed=1)[0],
            "clock": with_a_clock,
            "two savers": best_of_two_savers,
            "two monitors": best_of_the_second_monitor,
            "tuner": lambda: with_a_tuner(None),
            "async": whole_files_at_each_write,
            "in place": is_written_in_place,
            "devices": lambda: fit("devices", devices=4),
            # It comes last, since a job that has had a signal stops at every later step.
            "preempted": preempted,
        }
    else:
        cases = {
            name: lambda n=name, s=steps, o=options: [
                fit(f"{n} from {step}", f"{n}/step={step}.ckpt", **o)[0] for step in s
            ]
            for name, (steps, options) in runs.items()
        }
        cases |= {
            "devices": lambda: fit("devices", devices=[0, 1, 2, 3], num_nodes=2)[0],
            "two savers": lambda: best_of_two_savers("two savers 1/step=6.ckpt"),
            "two monitors": lambda: best_of_the_second_monitor("first/step=6.ckpt"),
            "tuner": lambda: with_a_tuner("steps/step=3.ckpt"),
            "signal": lambda: fit("slurm", "hpc")[0],
            "clipping": lambda: fit("refused", "steps/step=3.ckpt", gradient_clip_val=0.5),
            "hook": lambda: fit("refused", "steps/step=3.ckpt", make=Reinitialising),
            "another job": lambda: under_slurm("8", "1"),
            "first start": lambda: under_slurm("7", "0"),
        }
    return cases


@pytest.fixture(scope="module")
def results(job, tmp_path_factory):
    root = str(tmp_path_factory.mktemp("runs"))
    [unbroken] = job(None, save_or_resume, root, tries_cases=True, timeout=600).results
    return unbroken, *job(2, save_or_resume, root, tries_cases=True, timeout=600).results


@pytest.mark.parametrize(
    "run",
    [
        "steps",
        "averaging",
        "finished SWA",
        "finished EMA",
        "validations",
        "validations within epochs",
        "epochs",
        "early stopping",
        "float64",
    ],
)
def test_a_resumed_run_has_the_weights_of_an_unbroken_one(results, run):
    unbroken, *ranks = results
    for resumed in ranks:
        assert isinstance(resumed[run], list), resumed[run]
        assert resumed[run] == [unbroken[run]] * len(resumed[run])


def test_the_runs_differ_where_they_should(results):
    unbroken = results[0]
    assert unbroken["another seed"] != unbroken["steps"]
    assert (unbroken["early stopping"][1], unbroken["steps"][1]) == (6, 9)


def test_a_checkpoint_is_never_written_in_place(results):
    assert results[0]["in place"] == [False, "step=1.ckpt"]


def test_an_old_checkpoint_stays_until_the_next_is_written_in_the_background(results):
    assert results[0]["async"] == [0, 1, 1]


def test_a_periodic_checkpoint_knows_the_best_model_of_its_own_epoch(results):
    assert results[0]["two savers"] == results[1]["two savers"] == 1


def test_the_best_checkpoint_of_one_metric_knows_the_best_score_of_another(results):
    assert results[0]["two monitors"] == results[1]["two monitors"] == 1


def test_a_tuner_runs_before_a_new_training(results):
    assert results[0]["tuner"][1] == 6, results[0]["tuner"]


def test_what_a_hook_sets_at_the_start_of_a_resumed_run_is_not_overwritten(results):
    first, resumed = results[0]["clock"]
    assert resumed != first


def test_a_signal_gives_status_75_and_no_other_job_resumes_its_checkpoint(results):
    assert results[0]["preempted"] == 75
    assert results[1]["signal"] == results[0]["steps"]
    assert results[1]["another job"] == results[1]["first start"] == [results[0]["steps"], None]


def test_devices_are_ignored_under_a_launcher_and_refused_without_one(results):
    assert results[1]["devices"] == results[0]["steps"]
    assert "distinit run -n 4" in results[0]["devices"]


@pytest.mark.parametrize(
    ("case", "fact"),
    [
        ("clipping", "gradient_clip_val was 'None' and is now '0.5'"),
        ("hook", "'layer.bias'"),
        ("tuner", "saved at step 3"),
    ],
)
def test_a_resume_that_would_give_other_bits_is_refused_on_all_ranks(results, case, fact):
    for resumed in results[1:]:
        assert str(resumed[case]).startswith("Error: ") and fact in resumed[case], resumed[case]
