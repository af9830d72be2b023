"""Trains a ResNet-18 on generated images. Only the strategy is ours."""

import argparse

import lightning
import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import distinit.lightning


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torchvision.models.resnet18(num_classes=10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="resnet.ckpt")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--resume", metavar="CHECKPOINT")
options = parser.parse_args()

lightning.seed_everything(42)
augment = v2.Compose([v2.RandomCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
images = torchvision.datasets.FakeData(80, (3, 36, 36), transform=augment)
training, validation = torch.utils.data.random_split(images, [62, 18])

trainer = lightning.Trainer(
    strategy=distinit.lightning.Strategy(micro_batches=6), max_steps=options.steps
)
loaders = DataLoader(training, 4, shuffle=True), DataLoader(validation, 4)
trainer.fit(Classifier(), *loaders, ckpt_path=options.resume)
trainer.save_checkpoint(options.output)
