"""adapter_probe.py trainer|lightning: trains a small model in bfloat16 on the rank's device.

It trains once without a break, and once more from a checkpoint. It then prints one fingerprint of
the weights and the evaluation's result, which scripts/gpu-check compares between rank counts.
"""

import sys
import tempfile

import distinit

dist = distinit.init(deterministic=True, seed_derivation="shared")

import torch  # noqa: E402

MICRO_BATCHES = 5


def under_trainer(folder, resumes):
    import transformers

    import distinit.transformers

    transformers.set_seed(dist.master_seed)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(512, (50, 64))]
    config = transformers.GPT2Config(vocab_size=512, n_embd=128, n_layer=2, n_head=2)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=3,
        max_steps=6,
        save_steps=3,
        bf16=True,
        use_cpu=not dist.gpus,
        disable_tqdm=True,
    )
    trainer = distinit.transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=samples[:43],
        eval_dataset=samples[43:],
        micro_batches=MICRO_BATCHES,
    )
    trainer.train(f"{folder}/checkpoint-3" if resumes else None)
    return trainer.model, trainer.evaluate()["eval_loss"], trainer.args.device


def under_lightning(folder, resumes):
    import lightning
    import torchmetrics
    from torch import nn

    import distinit.lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            features = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()
            self.net = nn.Sequential(*features, nn.Dropout(), nn.Linear(16 * 6 * 6, 4))
            self.mean_loss = torchmetrics.MeanMetric()

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            self.mean_loss(nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
            self.log("val_loss", self.mean_loss)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(dist.master_seed)
    samples = [(torch.randn(3, 8, 8), index % 4) for index in range(50)]
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=3, save_top_k=-1
    )
    trainer = lightning.Trainer(
        strategy=distinit.lightning.Strategy(MICRO_BATCHES),
        max_epochs=2,
        precision="bf16-mixed",
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        model := Classifier(),
        torch.utils.data.DataLoader(samples[:43], 2, shuffle=True),
        torch.utils.data.DataLoader(samples[43:], 3),
        ckpt_path=f"{folder}/step=3.ckpt" if resumes else None,
    )
    return model, trainer.callback_metrics["val_loss"].item(), trainer.strategy.root_device


def outcome(folder, resumes):
    train = {"trainer": under_trainer, "lightning": under_lightning}[sys.argv[1]]
    model, loss, device = train(folder, resumes)
    bits = distinit.fingerprint({**model.state_dict(), "loss": torch.tensor(loss)})
    return f"weights {bits} on {device.type}"


with tempfile.TemporaryDirectory() as own_folder:
    shared_folder = distinit.broadcast_object(dist, own_folder)
    unbroken, resumed = outcome(shared_folder, False), outcome(shared_folder, True)
    distinit.barrier(dist)
assert resumed == unbroken, f"{unbroken}, but {resumed} after a resume"
if dist.rank == 0:
    print(unbroken)
