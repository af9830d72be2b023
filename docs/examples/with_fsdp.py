"""Trains a model that FSDP2 has sharded. The weights have the same bits on any number of ranks."""

import argparse

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distinit.torch

MICRO_BATCHES = 8

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=42)
dist = distinit.init(seed=parser.parse_args().seed, seed_derivation="shared", deterministic=True)
distinit.torch.init_process_group(dist)
device = distinit.torch.device(dist)

inputs = torch.randn(512, 16)
dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
loader = torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True)

# No rank ever holds the whole model: it is sharded first, and then initialized.
with torch.device("meta"):
    first, last = torch.nn.Linear(16, 32), torch.nn.Linear(32, 1)
model = torch.nn.Sequential(first, torch.nn.ReLU(), torch.nn.Dropout(0.1), last)
mesh = init_device_mesh(device.type, (dist.size,))
for unit in (first, last, model):
    fully_shard(unit, mesh=mesh)
model.to_empty(device=device)
for layer in (first, last):
    layer.reset_parameters()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

steps = distinit.torch.StepLoader(dist, loader, MICRO_BATCHES)
gradients = distinit.torch.GradientSum(dist, model, MICRO_BATCHES)
audit = distinit.Audit(dist)

for _epoch in range(2):
    for step in steps:
        for x, y in gradients.micro_batches(step):
            loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
            (loss / step.size).backward()
        distinit.torch.clip_grad_norm_(dist, model.parameters(), 1.0)
        optimizer.step()
        distinit.torch.audit_module(audit, step.number, model)

# The fingerprint covers all shards, so every rank must take it.
weights = distinit.fingerprint(model.state_dict())
if dist.rank == 0:
    print("weights", weights)
torch.distributed.destroy_process_group()
