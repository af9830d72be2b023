"""resume.py [FOLDER]: trains for 7 steps in three ways, from what FOLDER holds if it is given.

A run without FOLDER stores its state after step 2 in the folder "stored".
PyTorch's kernels differ among processors. So the weights come only from multiplying by powers of
two and adding two numbers at a time, which all of them round alike.
"""

import json
import random
import sys
from pathlib import Path

import distinit

dist = distinit.init(seed=42, deterministic=True, seed_derivation="shared", gpus="none")

import torch

import distinit.torch

stored = Path(sys.argv[1]) if sys.argv[1:] else None
MICRO_BATCHES, STEPS = 4, 7


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return {"x": torch.randint(-8, 8, (3,)).float() + index + random.getrandbits(2)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, 3))
        self.norm = torch.nn.BatchNorm1d(3, momentum=0.5, affine=False)

    def forward(self, x):
        self.norm(x)
        noise = distinit.RandomStream(random.getrandbits(64), "noise")
        slope = x * 2 ** torch.randint(3, (2, 3)) + noise.fill(torch.empty(2, 3), distinit.Normal())
        return {"loss": (self.weight * slope).sum()}


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)


def loader():
    return torch.utils.data.DataLoader(Samples(), batch_size=2, shuffle=True)


def in_a_loop(model):
    steps = distinit.torch.StepLoader(dist, loader(), MICRO_BATCHES)
    gradients = distinit.torch.GradientSum(dist, model, MICRO_BATCHES)
    optimizer = optimizer_of(model)
    if stored:
        steps.load_state_dict(json.loads((stored / "loader.json").read_text()))
        weights, momentum = torch.load(stored / "loop.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    while True:
        for step in steps:
            for batch in gradients.micro_batches(step):
                (model(**batch)["loss"] / step.size).backward()
            optimizer.step()
            if step.number == 1 and dist.rank == 0:
                Path("stored").mkdir(exist_ok=True)
                Path("stored/loader.json").write_text(json.dumps(steps.state_dict()) + "\n")
                torch.save([model.state_dict(), optimizer.state_dict()], "stored/loop.pt")
            if step.number + 1 == STEPS:
                return


def under_trainer(model):
    import transformers

    import distinit.transformers

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 2

    arguments = transformers.TrainingArguments(
        "stored",
        per_device_train_batch_size=2,
        max_steps=STEPS,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        disable_tqdm=True,
    )
    distinit.transformers.Trainer(
        model,
        arguments,
        train_dataset=Samples(),
        optimizers=(optimizer_of(model), None),
        callbacks=[SaveOnce()],
        micro_batches=MICRO_BATCHES,
    ).train(stored and str(stored / "checkpoint-2"))


def under_lightning(model):
    import lightning

    import distinit.lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)

        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                self.trainer.save_checkpoint("stored/lightning.ckpt")

        def configure_optimizers(self):
            return optimizer_of(self)

    strategy = distinit.lightning.Strategy(MICRO_BATCHES)
    trainer = lightning.Trainer(strategy=strategy, max_steps=STEPS, barebones=True)
    trainer.fit(Module(), loader(), ckpt_path=stored and stored / "lightning.ckpt")


for train in (in_a_loop, under_trainer, under_lightning):
    train(model := Model())
    if dist.rank == 0:
        print(f"weights {train.__name__}:", distinit.fingerprint(model.state_dict()), flush=True)
