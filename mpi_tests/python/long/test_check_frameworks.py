"""`check --torch` under Trainer, Lightning and their launchers. REPEATS=20 repeats the passes."""

import os
import sys
from pathlib import Path

import pytest
from planted import CLEAN

MODEL = """\
import os, time, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))

    def forward(self, x):
        scale = 1
        return {"loss": (self.layers(x) * scale).square().mean()}  # here

torch.manual_seed(0)
net, samples = Net(), [{"x": row} for row in torch.randn(24, 4)]
"""

TRAINER = f"""{MODEL}
import transformers

args = transformers.TrainingArguments("out", per_device_train_batch_size=4, use_cpu=True)
transformers.Trainer(net, args, train_dataset=samples).train()
torch.distributed.destroy_process_group()
"""

LIGHTNING = f"""{MODEL}
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

devices = int(os.environ["WORLD_SIZE"])
trainer = lightning.Trainer(strategy="ddp", devices=devices, max_epochs=2, logger=False)
trainer.fit(Module(), torch.utils.data.DataLoader(samples, 4, shuffle=True))
torch.distributed.destroy_process_group()
"""

SCRIPTS = {"ddp": CLEAN, "trainer": TRAINER, "lightning": LIGHTNING}
TOOLS = Path(sys.executable).parent


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_clean_script_passes_every_time(check, name):
    for _ in range(int(os.environ.get("REPEATS", 1))):
        assert check("--layouts=2", source=SCRIPTS[name])["verdict"] == "identical"


@pytest.mark.parametrize(
    ("name", "launcher", "program"),
    [
        ("trainer", "accelerate launch --cpu --num_processes {ranks}", ["train.py"]),
        ("lightning", "torchrun --local-addr 127.0.0.1 --nproc-per-node {ranks}", []),
    ],
)
def test_a_bug_is_found_under_a_framework_and_its_own_launcher(check, name, launcher, program):
    # On the CPU, accelerate starts one process.
    flags = [f"--layouts={1 if program else 2}", f"--launcher={TOOLS}/{launcher}"]
    changes = {"scale = 1": "scale = time.time() % 1  # source"}
    if program:
        changes["torch.distributed.destroy_process_group()"] = ""
    origin = check(*flags, source=SCRIPTS[name], changes=changes, program=program, status=1)[
        "origin"
    ]
    assert (origin["kind"], [origin["line"]]) == ("clock", check.marked("here"))
    assert [origin["source"]["line"]] == check.marked("source")
