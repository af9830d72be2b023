"""The example of TRL, on two layers of the pretrained SmolLM2, which this downloads."""

import json
import sys
from pathlib import Path

import huggingface_hub
import safetensors.torch

import distinit

EXAMPLE = Path(__file__).parents[3] / "docs/examples/with_trl.py"
STAGES = ("sft", "dpo", "grpo")


def test_three_stages_give_one_model_and_one_log(launch, build, tmp_path):
    model = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )

    def train(layout, output, *more, script=EXAMPLE, prefix=()):
        arguments = ["--model", model, "--layers", "2", "--steps", "2", "--output", output, *more]
        # Without a hash seed each rank would restart, and import the frameworks twice.
        command = ["env", "PYTHONHASHSEED=0", *prefix, sys.executable, script, *arguments]
        launch(layout, *command, cwd=tmp_path)
        return [result_of(tmp_path / output / stage) for stage in STAGES]

    expected = train(1, "one")
    assert len({weights for weights, _ in expected}) == len(STAGES)
    assert train(2, "other") == expected
    assert train(3, "other") == expected
    assert train(2, "other", "--resume", "one") == expected

    def stock(ranks):
        source = EXAMPLE.read_text().replace("distinit.trl", "trl")
        source = source.replace('_steps": 6,', f'_steps": {6 // ranks}, "use_cpu": True,')
        (tmp_path / "stock.py").write_text(source)
        prefix = build / "bin/distinit", "exec", "--torch", "--seed", "1", "--"
        return train(ranks, "other", script="stock.py", prefix=prefix)

    for on_one, on_two in zip(stock(1), stock(2), strict=True):
        assert on_one[0] != on_two[0]


def result_of(folder):
    log = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    log = [
        {key: value for key, value in entry.items() if not ("time" in key or "second" in key)}
        for entry in log
    ]
    return distinit.fingerprint(safetensors.torch.load_file(folder / "model.safetensors")), log
