import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import distinit.torch

dist = distinit.init(seed=42, deterministic=True)
distinit.torch.init_process_group(dist)
torch.manual_seed(42)
points = torch.randn(500, 8)
dataset = TensorDataset(points, (points.sum(1) > 0).long())
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 2))
gradients = distinit.torch.GradientSum(dist, model, 6)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=10, sampler=sampler)
steps = distinit.torch.StepLoader(dist, loader, micro_batches=6)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for step in steps:
        optimizer.zero_grad()
        for inputs, targets in gradients.micro_batches(step):
            (nn.functional.cross_entropy(model(inputs), targets) / step.size).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

if torch.distributed.get_rank() == 0:
    torch.save(model.state_dict(), "model.pt")
torch.distributed.destroy_process_group()
