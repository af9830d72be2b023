"""Trainer and Lightning save at a signal to one rank and its workers, and resume on others."""

import re

import pytest


def train(framework, sharded, folder, signalled_step, resumed):
    import multiprocessing
    import os
    import subprocess

    import torch
    from torch.distributed.fsdp import fully_shard

    import distinit

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    samples = [{"x": x, "labels": x.sum(0, True)} for x in torch.randn(48, 4)]
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def loss_of(step, x, labels):
        if (step, dist.rank) == (signalled_step, 1):
            processes = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
            name = "-TERM" if step % 2 else "-USR1"
            subprocess.run(
                ["bash", "-c", 'kill "$@"', "kill", name, *map(str, processes)], check=True
            )
        return (net(x) - labels).square().mean()

    if framework == "transformers":
        import transformers

        class Model(torch.nn.Module):
            def forward(self, x, labels):
                return {"loss": loss_of(trainer.state.global_step, x, labels)}

        model = Model()
        model.net = net
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            num_train_epochs=2,
            learning_rate=0.01,
            save_strategy="no",
            save_only_model=True,
            eval_strategy="epoch",
            prediction_loss_only=True,
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs={"patience": 0, "threshold": 1},
            metric_for_best_model="loss",
            dataloader_num_workers=1,
            disable_tqdm=True,
            fsdp=sharded or None,
        )
        trainer = distinit.transformers.Trainer(
            model, arguments, train_dataset=samples, eval_dataset=samples[:4], micro_batches=6
        )
        trainer.train(resumed)
    else:
        import lightning

        class Module(lightning.LightningModule):
            def configure_model(self):
                if sharded:
                    fully_shard(net, mesh=self.device_mesh)

            def training_step(self, batch):
                return loss_of(self.global_step, **batch)

            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(net.parameters(), 0.01)
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        module = Module()
        module.net = net
        strategy = distinit.lightning.Strategy(micro_batches=6, sharded=sharded)
        loader = torch.utils.data.DataLoader(
            samples, 2, shuffle=True, num_workers=1, persistent_workers=True
        )
        trainer = lightning.Trainer(
            strategy=strategy,
            max_epochs=2,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, loader, ckpt_path=resumed)
    return distinit.fingerprint(net.state_dict())


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_signalled_run_ends_with_the_bits_of_an_undisturbed_one(
    job, tmp_path, framework, sharded
):
    arguments = train, framework, sharded, str(tmp_path)
    [undisturbed] = job(1, *arguments, None, None).results
    # Within an epoch, and at its last step.
    for step in (2, 3):
        stopped = job(2, *arguments, step, None, status=75)
        assert stopped.results == []
        assert "Traceback" not in stopped.err
        [checkpoint] = re.findall(r"unfinished; go on with .*='(.*)'\)", stopped.err)
        assert job(3, *arguments, None, checkpoint).results == [undisturbed] * 3
    assert job(2, *arguments, 7, None).results == [undisturbed] * 2


def test_a_requeued_slurm_job_resumes_the_checkpoint_that_it_saved(job, tmp_path):
    arguments = train, "lightning", False, str(tmp_path)
    [undisturbed] = job(1, *arguments, None, None).results
    job(2, *arguments, 2, None, variables={"SLURM_JOB_ID": 7}, status=75)
    # A run that started afresh would get the signal again.
    requeued = job(2, *arguments, 2, None, variables={"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1})
    assert requeued.results == [undisturbed] * 2


def test_lightnings_own_answer_to_sigterm_is_a_failing_status(job, tmp_path):
    variables = {"DISTINIT_STOP_SIGNALS": "none"}
    stopped = job(1, end_at_sigterm, str(tmp_path), variables=variables, status=143)
    assert stopped.results == []


def end_at_sigterm(folder):
    import signal

    import lightning
    import torch

    import distinit.lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            signal.raise_signal(signal.SIGTERM)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    strategy = distinit.lightning.Strategy(1)
    trainer = lightning.Trainer(strategy=strategy, max_epochs=2, default_root_dir=folder)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 1)))
