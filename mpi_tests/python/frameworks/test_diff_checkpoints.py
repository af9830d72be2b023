"""`distinit diff` on checkpoints. Most cases call its Python side in this process."""

import argparse
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

sys.path.insert(0, str(Path(__file__).parents[3] / "src/python/tracer"))
from distinit_tracer.checkpoints import report

# Three ranks have saved `stored_state()` in this folder.
STORED = Path(__file__).with_name("stored_shards")
SECTIONS = (
    "differing_manifest_entries",
    "tensors_only_in_a",
    "tensors_only_in_b",
    "differing_tensors",
    "differing_values",
)


def stored_state():
    weight = torch.arange(10.0).view(5, 2)
    bias, groups = torch.tensor([-1, -2]).bfloat16(), [{"lr": 0.5, "betas": (0.9, 0.99)}]
    return {
        "model": {"weight": weight, "bias": bias, "count": torch.tensor(7)},
        "optimizer": {"state": {0: {"exp_avg": weight / 4}}, "param_groups": groups},
        "step": 3,
    }


def write(folder, files):
    """Writes each value in the format of its file's suffix, and returns the folder."""
    folder.mkdir()
    for name, value in files.items():
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(value))
        elif name.endswith(".safetensors"):
            safetensors.torch.save_file(value, folder / name)
        else:
            torch.save(value, folder / name)
    return folder


def answer(one, other):
    result = report.report_on(str(one), str(other), True)
    return json.loads(result["report"]) if "report" in result else result


def differing(one, other):
    """The names of everything that differs."""
    result = answer(one, other)
    names = [finding["name"] for section in SECTIONS for finding in result[section]]
    assert result["verdict"] == ("differs" if names else "identical")
    return names


def test_shards_are_compared_by_their_values(tmp_path):
    shutil.copytree(STORED, tmp_path / "sharded/shards")
    state = stored_state()
    assert differing(tmp_path / "sharded", write(tmp_path / "same", {"state.pt": state})) == []

    # These elements are in the second rank's shard and in the third's. The copy is column-major.
    state["model"]["weight"] = weight = state["model"]["weight"].t().contiguous().t()
    weight[4, 0], weight[3, 1] = -1, 7.5
    state["optimizer"]["param_groups"][0]["lr"] = 0.25
    changed = write(tmp_path / "changed", {"state.pt": state})
    assert differing(tmp_path / "sharded", changed) == [
        "model/weight",
        "optimizer/param_groups/0/lr",
    ]
    [found] = answer(tmp_path / "sharded", changed)["differing_tensors"]
    assert (found["differing_elements"], found["elements"]) == (2, 10)
    assert found["first"] == {"index": [3, 1], "a": "7 (0x40e00000)", "b": "7.5 (0x40f00000)"}


def test_bits_types_shapes_and_names(tmp_path):
    large = torch.zeros(3, 200_000)
    same = {"nan": torch.tensor([torch.nan]), "empty": torch.ones(0, 2), "ids": torch.arange(3)}
    one = {"zero": torch.zeros(()), "type": torch.ones(2), "shape": torch.ones(2), "large": large}
    other = {"zero": -torch.zeros(()), "type": torch.ones(2).half(), "shape": torch.ones(1, 2)}
    other["large"] = large.clone()
    other["large"][1:, -1] = 1e-45
    safetensors.torch.save_file(same | one | {"old": torch.ones(1)}, tmp_path / "a", {"by": "me"})
    same["ids"], same["nan"] = np.arange(3), torch.nn.Parameter(same["nan"])
    torch.save(same | other | {"new": torch.ones(1)}, tmp_path / "b")

    result = answer(tmp_path / "a", tmp_path / "b")
    found = {each["name"]: each for each in result["differing_tensors"]}
    kinds = {"zero": "bits", "type": "type", "shape": "shape", "large": "bits"}
    assert {name: each["kind"] for name, each in found.items()} == kinds
    assert found["large"]["differing_elements"] == 2
    assert found["large"]["first"]["index"] == [1, 199_999]
    assert differing(tmp_path / "a", tmp_path / "b")[:2] == ["old", "new"]
    assert (result["tensors"], result["differing_values"]) == (7, [])
    assert [note["kind"] for note in result["notes"]] == ["no_manifest"]


def trainer_files(noise, value):
    metrics = {"train": {"step_time": [noise], "reward": [value]}}
    return {
        "model.safetensors": {"weight": torch.ones(2)},
        "training_args.bin": argparse.Namespace(ranks=noise),
        f"rng_state_{noise}.pth": {"cpu": torch.tensor(noise)},
        "trainer_state.json": {"global_step": 2, "log_history": [{"eval_runtime": noise}]},
        "distinit_trainer_state.pt": {"merged_attributes": {"_metrics": metrics}},
        "distinit_state.json": {"manifest": {"seed": value}, "files": {"model.safetensors": noise}},
    }


def lightning_files(noise, value):
    saver = {"best_model_path": f"/{noise}", "best_k_models": {f"/{noise}": torch.ones(())}}
    checkpoint = {
        "pytorch-lightning_version": "2",
        "state_dict": {"weight": torch.ones(2)},
        "callbacks": {"Saver": saver, "Timer": {"time_elapsed": noise}, "Own": {"count": value}},
        "distinit": {"manifest": {"seed": value}},
    }
    return {"last.ckpt": checkpoint}


def own_loop_files(noise, value):
    state = {"objects": {"model": {"weight": torch.tensor(value)}}}
    return {
        "state.pt": state | {"generators": {"cpu": torch.tensor(noise)}},
        "distinit_state.json": {"version": 1, "step": 2, "manifest": {"seed": value}, "files": {}},
    }


@pytest.mark.parametrize(
    ("files", "inner", "name"),
    [
        (trainer_files, "", "distinit_trainer_state.pt/merged_attributes/_metrics/train/reward"),
        (lightning_files, "last.ckpt", "callbacks/Own/count"),
        (own_loop_files, "", "objects/model/weight"),
    ],
)
def test_bookkeeping_does_not_count(tmp_path, files, inner, name):
    one, same, other = (
        write(tmp_path / str(noise), files(noise, value)) / inner
        for noise, value in enumerate([1, 1, 2])
    )
    assert differing(one, same) == []
    assert differing(one, other) == ["seed", name]


def test_a_stock_checkpoint_is_compared_without_a_manifest(tmp_path):
    weights = {"a": torch.ones(2), "b": torch.ones(3)}
    state = {"manifest": {"seed": "1"}, "epoch": 0}
    ours = write(tmp_path / "ours", {"model.safetensors": weights, "distinit_state.json": state})
    parts = {
        f"model-0000{at}-of-00002.safetensors": {key: weights[key]} for at, key in enumerate("ab")
    }
    stock = write(tmp_path / "stock", parts)
    assert differing(ours, stock) == []
    assert "B has no manifest" in answer(ours, stock)["notes"][0]["text"]
    (stock / min(parts)).unlink()
    assert differing(ours, stock) == ["model.safetensors/a"]


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp", "distinit_outline.pt"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "zeroed"])
def test_damaged_shards_are_named(tmp_path, name, damage):
    folder = shutil.copytree(STORED, tmp_path / "shards")
    data = (STORED / name).read_bytes()
    listing = {"version": 1, "files": {f"shards/{name}": ""}}
    (tmp_path / "distinit_state.json").write_text(json.dumps(listing))
    (folder / name).unlink()
    if damage != "missing":
        contents = {"empty": b"", "cut": data[:300], "zeroed": bytes(len(data))}
        (folder / name).write_bytes(contents[damage])
    assert f"shards/{name}" in answer(STORED, tmp_path)["failure"]


def test_no_code_from_a_pickle_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = write(tmp_path / "a", {"model.pt": {"weight": torch.ones(1), "x": MakesFolder()}})
    assert differing(folder, folder) == []
    (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    assert "is damaged" in answer(folder, folder)["failure"]
    assert not (tmp_path / "made").exists()


def test_the_command(run, build, tmp_path):
    def diff(*arguments, status):
        return run([build / "bin/distinit", "diff", *arguments], cwd=tmp_path, status=status)

    # These files are like those of distinit-train, which may have any name.
    for name, value in {"a": 0, "same": 0, "b": 1}.items():
        tensors = {f"layer{at}": torch.full([2], value) for at in range(23)}
        metadata = {"distinit-train": "1", "manifest.seed": str(value)}
        safetensors.torch.save_file(tensors, tmp_path / name, metadata)
    identical = "The checkpoints are identical: 23 tensors and the manifest.\n"
    assert diff("a", "same", status=0).out == identical
    out = diff("a", "b", status=1).out
    assert "seed: '0' in A and '1' in B" in out and "and 3 more" in out
    assert out.count("2 of 2 elements differ; the first, at [0], is 0 in A and 1 in B") == 20
    assert len(json.loads(diff("--json", "a", "b", status=1).out)["differing_tensors"]) == 23
    assert "compared with itself" in diff(STORED, STORED, status=0).out

    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:-1])
    write(tmp_path / "traced", {})
    (tmp_path / "traced/trace.jsonl").write_text('{"type":"header","format":1}\n')
    write(tmp_path / "empty", {})
    (tmp_path / "run/step-4").mkdir(parents=True)
    (tmp_path / "run/step-4/distinit_state.json").write_text("{}")
    refused = {
        "a absent": "cannot read 'absent'",
        "absent gone": "Give two traces or two checkpoints",
        "a run": "name one of them, such as 'run/step-4'",
        "a cut": "'cut' is damaged",
        "a traced": "'traced' is a trace and 'a' is a checkpoint",
        "a empty": "found no tensors in 'empty'",
        "empty empty": "has no tensors and no trace",
        **{
            f"{flag} a same": f"{flag.split()[0]} is only for traces"
            for flag in ("--from-step 0", "--tolerance 0.1", "--junit out", "--html out")
        },
    }
    for arguments, message in refused.items():
        assert message in diff(*arguments.split(), status=2).err


def train_with_all(folder, sharded):
    """Saves after steps 2 and 4. Trainer and Lightning also resume from step 2, into "resumed"."""
    import accelerate
    import lightning
    import torch
    import transformers
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader

    import distinit.accelerate
    import distinit.lightning
    import distinit.transformers

    distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(23, (18, 6))]
    sizes = {"vocab_size": 23, "n_positions": 9, "n_embd": 10, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)

    def make():
        transformers.set_seed(0)
        return transformers.GPT2LMHeadModel(config)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make()

        def configure_model(self):
            for layer in (*self.net.transformer.h, self.net) if sharded else ():
                fully_shard(layer, mesh=self.device_mesh)

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    for output, resumes in ((folder, False), (f"{folder}/resumed", True)):
        arguments = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=2,
            max_steps=4,
            save_steps=2,
            use_cpu=True,
            fsdp=sharded or None,
        )
        trainer = distinit.transformers.Trainer(
            make(), arguments, train_dataset=samples, micro_batches=3
        )
        trainer.train(resumes and f"{folder}/checkpoint-2")

        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            output, "{step}", every_n_train_steps=2, save_top_k=-1
        )
        strategy = distinit.lightning.Strategy(3, sharded=sharded)
        trainer = lightning.Trainer(
            strategy=strategy, max_steps=4, callbacks=[saving], logger=False
        )
        path = f"{folder}/step=2.ckpt" if resumes else None
        trainer.fit(Module(), DataLoader(samples, 2, shuffle=True), ckpt_path=path)

    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2) if sharded else None
    accelerator = distinit.accelerate.Accelerator(cpu=True, fsdp_plugin=plugin, micro_batches=3)
    model = make()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(samples, 2))
    for epoch in (1, 2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(f"{folder}/epoch-{epoch}")


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_the_adapters_on_two_layouts(job, tmp_path, sharded):
    one, other = tmp_path / "one", tmp_path / "other"
    job(1, train_with_all, str(one), sharded)
    job(2, train_with_all, str(other), sharded)
    for earlier, last in (
        ("checkpoint-2", "checkpoint-4"),
        ("step=2.ckpt", "step=4.ckpt"),
        ("epoch-1", "epoch-2"),
    ):
        assert differing(one / last, other / last) == []
        if last != "epoch-2":
            assert differing(one / last, other / "resumed" / last) == []
        control = answer(one / last, other / earlier)
        assert control["has_manifest"] == [True, True]
        assert len(control["differing_tensors"]) > 0.9 * control["tensors"] > 40


def train_in_own_loop(folder, sharded):
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    model, samples = torch.nn.Linear(4, 5), torch.arange(96.0).view(24, 4)
    if sharded:
        distinit.torch.init_process_group(dist)
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    gradients = distinit.torch.GradientSum(dist, model, 3)
    steps = distinit.torch.StepLoader(dist, DataLoader(samples, 2), micro_batches=3)
    state = {"model": model, "optimizer": optimizer, "steps": steps}
    with distinit.torch.Checkpoints(dist, folder, state, every=2) as checkpoints:
        for step in steps:
            for batch in gradients.micro_batches(step):
                model(batch).square().mean().backward()
            optimizer.step()
            checkpoints.save(step.number + 1)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_an_own_loop_on_two_layouts(job, tmp_path, sharded):
    job(1, train_in_own_loop, str(tmp_path / "one"), sharded)
    job(2, train_in_own_loop, str(tmp_path / "other"), sharded)
    assert differing(tmp_path / "one/step-4", tmp_path / "other/step-4") == []
    assert "objects/model/weight" in differing(tmp_path / "one/step-4", tmp_path / "other/step-2")
