"""Trains a small network with PyTorch. The weights have the same bits on any number of ranks."""

import argparse

import torch

import distinit.torch

MICRO_BATCHES = 8

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=42)
# With a shared seed, all ranks draw the same data set and the same initial weights.
dist = distinit.init(seed=parser.parse_args().seed, seed_derivation="shared", deterministic=True)
device = distinit.torch.device(dist)

inputs = torch.randn(512, 16)
dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
loader = torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True)  # Of micro-batches.
model = torch.nn.Sequential(
    torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

steps = distinit.torch.StepLoader(dist, loader, MICRO_BATCHES)
gradients = distinit.torch.GradientSum(dist, model, MICRO_BATCHES)
audit = distinit.Audit(dist)

for _epoch in range(2):
    for step in steps:
        # PyTorch is reseeded for each of this rank's micro-batches.
        for x, y in gradients.micro_batches(step):
            loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
            (loss / step.size).backward()
        optimizer.step()  # Each grad is now the sum over all micro-batches.
        distinit.torch.audit_module(audit, step.number, model)  # Raises if the ranks differ.

if dist.rank == 0:
    print("weights", distinit.fingerprint(model.state_dict()))
