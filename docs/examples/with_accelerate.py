"""The usual loop of Accelerate. Only the import of Accelerator and `micro_batches` are ours."""

import argparse

import torch
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import distinit
from distinit.accelerate import Accelerator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()

accelerator = Accelerator(micro_batches=6)
set_seed(options.seed)

points = torch.randn(400, 8)
labels = (points[:, 0] * points[:, 1] > 0).long()
training = DataLoader(TensorDataset(points[:350], labels[:350]), batch_size=8, shuffle=True)
held_out = DataLoader(TensorDataset(points[350:], labels[350:]), batch_size=8)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
model, optimizer, scheduler, training, held_out = accelerator.prepare(
    model, optimizer, scheduler, training, held_out
)

for epoch in range(4):
    model.train()
    for inputs, targets in training:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(inputs), targets))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    model.eval()
    hits = []
    for inputs, targets in held_out:
        with torch.no_grad():
            hits.append(accelerator.gather_for_metrics(model(inputs).argmax(1) == targets))
    accelerator.print(f"epoch {epoch}: accuracy {torch.cat(hits).float().mean():.3f}")

accelerator.print("weights", distinit.fingerprint(model.state_dict()))
