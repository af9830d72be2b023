"""`distinit.torch.Checkpoints`, and the automatic resume of the adapters."""

import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "docs/examples/with_checkpoints.py"


def own_loop(folder, is_sharded, last_step, signal_at=None):
    import os
    import signal

    import torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    distinit.torch.init_process_group(dist)

    def train(folder, is_sharded, last_step):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 1))
        model.register_buffer("offset", torch.zeros(()), persistent=False)
        for layer in (model[0], model) if is_sharded else ():
            fully_shard(layer)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
        loader = torch.utils.data.DataLoader(torch.randn(30, 4), 3, shuffle=True)
        steps = distinit.torch.StepLoader(dist, loader, 4)
        gradients = distinit.torch.GradientSum(dist, model, 4)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": steps}
        with distinit.torch.Checkpoints(dist, folder, state, every=2, keep=2) as checkpoints:
            first = done = checkpoints.resume()
            while done < last_step:
                for step in steps:
                    for batch in gradients.micro_batches(step):
                        (model(batch) - model.offset).square().mean().backward()
                    optimizer.step()
                    scheduler.step()
                    model.offset += torch.rand(())
                    done += 1
                    if (done, dist.rank) == (signal_at, dist.size - 1):
                        os.kill(os.getpid(), signal.SIGTERM)
                    checkpoints.save(done)
                    if done == last_step:
                        break
                model.offset += 1
        return first, distinit.fingerprint(model.state_dict())

    return [train(f"{folder}/{kind}", kind, last_step) for kind in is_sharded]


def test_a_run_goes_on_after_a_signal_and_past_a_damaged_checkpoint(job, tmp_path):
    kinds = [False, True]
    [expected] = job(1, own_loop, str(tmp_path), kinds, 7).results
    folders = [tmp_path / str(kind) for kind in kinds]
    # Step 6 ends an epoch, and the code after that epoch's loop is still to run.
    assert job(1, own_loop, str(tmp_path), [False], 7).results == [[[6, expected[0][1]]]]
    for folder, file in zip(folders, ("state.pt", "shards/__0_0.distcp"), strict=True):
        assert sorted(path.name for path in folder.iterdir()) == ["step-4", "step-6"]
        damaged = bytearray((folder / "step-6" / file).read_bytes())
        damaged[len(damaged) // 2] ^= 1
        (folder / "step-6" / file).write_bytes(damaged)
    outcome = job(2, own_loop, str(tmp_path), [True], 7, 5, status=75)
    assert "passes over a damaged checkpoint" in outcome.err
    assert "UserWarning" not in outcome.err
    assert (folders[1] / "damaged-step-6.1").is_dir()
    for result in job(3, own_loop, str(tmp_path), kinds, 7).results:
        assert result == [[4, expected[0][1]], [5, expected[1][1]]]
    assert expected[0][0] == 0


@pytest.mark.slow
def test_the_demonstration_ends_with_the_same_weights_after_a_kill(run, build, tmp_path):
    def train(ranks, *options):
        launcher = [build / "bin/distinit", "run", "-n", ranks, "--max-restarts", "1"]
        return run([*launcher, sys.executable, EXAMPLE, *options], cwd=tmp_path)

    killed = train("3", "--folder", "killed", "--kill-at", "25")
    assert "goes on with step 20, and has lost" in killed.err
    assert killed.out == train("1", "--folder", "undisturbed").out != ""


def try_misuse():
    import fractions
    import pathlib

    import torch

    import distinit.torch

    dist = distinit.init(seed=1)
    model = torch.nn.Linear(1, 1)

    class Odd:
        def state_dict(self):
            return {"value": fractions.Fraction(1, 3)}

        def load_state_dict(self, state): ...

    def save(folder, state):
        with distinit.torch.Checkpoints(dist, folder, state) as checkpoints:
            checkpoints.save(1)

    def resume(state):
        return distinit.torch.Checkpoints(dist, "saved", state).resume()

    def resume_changed(folder, change):
        save(folder, {"model": model})
        change(pathlib.Path(folder, "step-1/distinit_state.json"))
        return distinit.torch.Checkpoints(dist, folder, {"model": model}).resume()

    def flip_step(record):
        record.write_text(record.read_text().replace('"step": 1', '"step": 3'))

    return {
        "flipped": lambda: resume_changed("flipped", flip_step),
        "not written by": lambda: resume_changed(
            "mine", lambda r: (r.parents[1] / "step-2").mkdir()
        ),
        "right": lambda: (save("saved", {"model": model}), resume({"model": model})),
        "call resume() first": lambda: save("saved", {"model": model}),
        "pass the same state": lambda: resume({"net": model}),
        "cannot be saved": lambda: save("other", {"step": 3}),
        "cannot be loaded safely": lambda: save("other", {"odd": Odd()}),
        "keep cannot be 0": lambda: distinit.torch.Checkpoints(dist, "x", {"a": model}, keep=0),
    }


def test_misuse_is_refused(job):
    [result] = job(None, try_misuse, tries_cases=True).results
    assert result.pop("right") == [None, 1]
    assert result.pop("flipped") == 0
    for expected, message in result.items():
        assert expected in message


def resume_automatically(folder, last_step, is_sharded):
    import lightning
    import torch
    import transformers
    from torch.distributed.fsdp import fully_shard

    import distinit.lightning
    import distinit.transformers

    distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    samples = [{"x": row} for row in torch.randn(40, 4)]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 4))

        def configure_model(self):
            if is_sharded:
                fully_shard(self.net, mesh=self.device_mesh)

        def forward(self, x):
            passes.append(True)
            return {"loss": self.net(x).square().mean()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    passes, first, second = [], Module(), Module()
    arguments = transformers.TrainingArguments(
        f"{folder}/trainer",
        per_device_train_batch_size=2,
        max_steps=last_step,
        lr_scheduler_type="constant",
        save_steps=2,
        use_cpu=True,
        fsdp=is_sharded or None,
    )
    trainer = distinit.transformers.Trainer(
        first, arguments, train_dataset=samples, micro_batches=2
    )
    trainer.train(resume_from_checkpoint="auto")
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        f"{folder}/lightning", "{step}/model", every_n_train_steps=2, save_top_k=-1
    )
    strategy = distinit.lightning.Strategy(2, sharded=is_sharded)
    options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    lightning.Trainer(strategy=strategy, max_steps=last_step, callbacks=[saver], **options).fit(
        second, torch.utils.data.DataLoader(samples, 2), ckpt_path="auto"
    )
    return len(passes), [distinit.fingerprint(model.state_dict()) for model in (first, second)]


@pytest.mark.parametrize("is_sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_adapters_start_afresh_and_later_pass_over_a_damaged_checkpoint(
    job, tmp_path, is_sharded
):
    [[passes, expected]] = job(1, resume_automatically, str(tmp_path), 6, is_sharded).results
    assert passes == 2 * 2 * 6
    newest = [tmp_path / "trainer/checkpoint-6", tmp_path / "lightning/step=6/model.ckpt"]
    names = (
        ["optimizer_0/__0_0.distcp", "shards/__0_0.distcp"]
        if is_sharded
        else ["trainer_state.json", ""]
    )
    for checkpoint, name in zip(newest, names, strict=True):
        content = (checkpoint / name).read_bytes()
        is_text = name.endswith(".json")
        (checkpoint / name).write_bytes(content.replace(b"6", b"7") if is_text else content[:-100])
    # The spot checks add one pass to each of the two steps that are left.
    variables = {"DISTINIT_SPOT_CHECK": 1}
    outcome = job(1, resume_automatically, str(tmp_path), 6, is_sharded, variables=variables)
    assert outcome.results == [[2 * 3 * 2, expected]]
    assert outcome.err.count("passes over a damaged checkpoint") == 2
    assert expected[0] != expected[1]
