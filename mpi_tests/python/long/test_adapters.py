"""The examples of Trainer, Lightning and a converted loop, with real models on many layouts."""

import difflib
import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import distinit

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "docs/examples"
LAYOUTS = ["1", "2", "3", "4", "2+1"]
# Simulated hosts have a network of their own.
OWN_NETWORK = dict.fromkeys(["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"])


@pytest.fixture
def launch(run, build, tmp_path):
    """`changes` turn an example into its stock twin, which gets torchrun's variables."""

    def start(layout, example, *arguments, changes=None):
        source = (EXAMPLES / example).read_text()
        for old, new in (changes or {}).items():
            assert old in source
            source = source.replace(old, new)
        (tmp_path / "script.py").write_text(source)
        stock = [build / "bin/distinit", "exec", "--torch", "--deterministic", "--seed=1", "--"]
        # Without a hash seed each rank would restart, and import the frameworks twice.
        command = [build / "mpi_tests/bin/launch", layout, "env", "PYTHONHASHSEED=0"]
        command += stock if changes is not None else []
        command += [sys.executable, "script.py", *map(str, arguments)]
        outcome = run(command, cwd=tmp_path, variables=OWN_NETWORK if "+" in layout else {})
        assert "DistinitWarning" not in outcome.err

    return start


def test_distilgpt2_under_trainer_gives_one_model_and_the_stock_trainer_does_not(
    launch, distilgpt2, tmp_path
):
    # 27 samples to train on: two whole steps, and one of a batch and a half.
    lines = filter(str.strip, (ROOT / "docs/same-bits.md").read_text().splitlines())
    (tmp_path / "text").write_text("\n".join(list(lines)[:31]))

    def train(layout, *more, output="out", changes=None):
        arguments = ["text", "--model", distilgpt2, "--steps", 4, "--output", output, *more]
        launch(layout, "with_trainer.py", *arguments, changes=changes)
        return distinit.fingerprint(
            safetensors.torch.load_file(tmp_path / output / "model.safetensors")
        )

    ours = {train(layout) for layout in LAYOUTS}
    ours.add(train("2", "--resume", "out/checkpoint-2", output="resumed"))
    assert len(ours) == 1

    def stock(ranks):
        accumulation = f"use_cpu=True, gradient_accumulation_steps={6 // ranks},"
        changes = {"distinit.transformers": "transformers", "micro_batches=6,": ""}
        return train(str(ranks), changes=changes | {"logging_steps=1,": accumulation})

    assert stock(1) != stock(2)


def test_a_resnet_under_lightning_gives_one_model_and_ddp_does_not(launch, tmp_path):
    def train(layout, *more, changes=None):
        launch(layout, "with_lightning.py", "--steps", 7, *more, changes=changes)
        return distinit.fingerprint(torch.load(tmp_path / "resnet.ckpt")["state_dict"])

    ours = {train(layout) for layout in LAYOUTS}
    launch("2", "with_lightning.py", "--steps", 4, "--output", "first.ckpt")
    ours.add(train("3", "--resume", "first.ckpt"))
    assert len(ours) == 1

    def stock(ranks):
        options = f"strategy='ddp', devices={ranks}, accumulate_grad_batches={6 // ranks}"
        strategy = "strategy=distinit.lightning.Strategy(micro_batches=6)"
        return train(str(ranks), changes={strategy: options, "import distinit.lightning": ""})

    assert stock(1) != stock(2)


def test_a_ddp_loop_converts_in_eight_lines_and_then_gives_one_model(launch, tmp_path):
    before, after = (
        [line for line in (EXAMPLES / name).read_text().splitlines() if line]
        for name in ("loop_before.py", "loop_after.py")
    )
    edits = difflib.SequenceMatcher(a=before, b=after).get_opcodes()
    assert 0 < sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") <= 8

    def train(layout, example, changes=None):
        launch(layout, example, changes=changes)
        return distinit.fingerprint(torch.load(tmp_path / "model.pt"))

    assert len({train(layout, "loop_after.py") for layout in ("1", "4", "2+1")}) == 1
    assert train("1", "loop_before.py", {}) != train("2", "loop_before.py", {})


def test_check_reads_the_trace_that_the_strategy_writes(run, build, tmp_path):
    check = [build / "bin/distinit", "check", "--layouts=1,4", "--seed=42", "--json", "--"]
    script = [sys.executable, EXAMPLES / "with_lightning.py", "--steps", "3"]
    assert json.loads(run(check + script, cwd=tmp_path).out)["verdict"] == "identical"
