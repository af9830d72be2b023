"""Prints the median time of a step under Trainer or Lightning, with our adapter or with DDP."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

STEPS, WARM_UP = 12, 3
# It gets the micro-batches of a step, whether to use the stock framework, and a call for each step.
Training = Callable[[int, bool, Callable[[], None]], None]


def under_trainer(micro_batches: int, is_stock: bool, tick: Callable[[], None]) -> None:
    """distilgpt2's shape, with 2 samples of 64 tokens in a micro-batch."""
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    if is_stock:
        from transformers import Trainer
    else:
        from distinit.transformers import Trainer

    transformers.set_seed(0)
    rows = torch.randint(50257, (STEPS * micro_batches * 2, 64))
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=per_rank(micro_batches) if is_stock else micro_batches,
            max_steps=STEPS,
            save_strategy="no",
            ddp_find_unused_parameters=False,
            use_cpu=not torch.cuda.is_available(),
            disable_tqdm=True,
        )
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        samples = [{"input_ids": row, "labels": row} for row in rows]
        Trainer(model, args, train_dataset=samples, callbacks=[Clock()]).train()


def under_lightning(micro_batches: int, is_stock: bool, tick: Callable[[], None]) -> None:
    """ResNet-18, with 16 images of 64 by 64 in a micro-batch."""
    import lightning
    import torchvision

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = torchvision.models.resnet18(num_classes=10)

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def on_before_optimizer_step(self, _optimizer: object) -> None:
            tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    lightning.seed_everything(0)
    options: dict[str, Any]
    if is_stock:
        devices, batches = int(os.environ["WORLD_SIZE"]), per_rank(micro_batches)
        options = {"strategy": "ddp", "devices": devices, "accumulate_grad_batches": batches}
    else:
        import distinit.lightning

        options = {"strategy": distinit.lightning.Strategy(micro_batches)}
    count = STEPS * micro_batches * 16
    images = torch.utils.data.TensorDataset(torch.randn(count, 3, 64, 64), torch.arange(count) % 10)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=STEPS, **quiet, **options)
    trainer.fit(Classifier(), torch.utils.data.DataLoader(images, 16, shuffle=True))


def per_rank(micro_batches: int) -> int:
    return micro_batches // int(os.environ["WORLD_SIZE"])


def report_median_step(frameworks: Mapping[str, Training], description: str | None) -> None:
    """Runs the training that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("framework", choices=frameworks)
    parser.add_argument("micro_batches", type=int, help="on all ranks together")
    parser.add_argument("--stock", action="store_true", help="needs torchrun's variables")
    options = parser.parse_args()

    ticks: list[float] = []
    run = frameworks[options.framework]
    run(options.micro_batches, options.stock, lambda: ticks.append(time.perf_counter()))
    if torch.distributed.get_rank() == 0:
        steps = [end - start for start, end in itertools.pairwise(ticks[WARM_UP:])]
        print(f"median step {1000 * statistics.median(steps):.1f} ms")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    report_median_step({"trainer": under_trainer, "lightning": under_lightning}, __doc__)
