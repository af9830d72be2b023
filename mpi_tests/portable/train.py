"""Trains a small transformer and a ResNet, and prints their fingerprints on each rank.

train.py on|off    the option `portable`
"""

import sys

# Before init(), as most scripts have it.
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

import distinit.torch

MICRO_BATCHES = 3


def transformer():
    layers = [nn.TransformerEncoderLayer(64, 4, 300, 0.1, "gelu", batch_first=True) for _ in "ab"]
    model = nn.Sequential(nn.Embedding(99, 64), *layers, nn.Flatten(), nn.Linear(64 * 16, 10))
    return model, torch.optim.AdamW(model.parameters()), lambda: torch.randint(99, (2, 16))


def resnet():
    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return model, optimizer, lambda: torch.randn(2, 3, 40, 40)


dist = distinit.init(
    seed=7, seed_derivation="shared", deterministic=True, portable=sys.argv[1], gpus="none"
)
for make in (transformer, resnet):
    model, optimizer, draw = make()
    distinit.torch.broadcast_parameters(dist, model)
    gradients = distinit.torch.GradientSum(dist, model, MICRO_BATCHES)
    for step in range(2):
        optimizer.zero_grad()
        for _ in gradients.leaves(step):
            nn.functional.cross_entropy(model(draw()), torch.tensor([1, 7])).backward()
        optimizer.step()
    weights = torch.cat([tensor.flatten().double() for tensor in model.state_dict().values()])
    sys.stdout.write(f"{make.__name__} {distinit.fingerprint(weights)}\n")
