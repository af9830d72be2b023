"""same_bits.py with the same samples and masks, but DistributedDataParallel adds the gradients.

Only the order of the additions differs, and that is enough to fail `distinit check`. The number of
ranks must divide the number of micro-batches.
"""

import contextlib

import torch
from language_model import LanguageModel, random_windows, read_arguments

import distinit.torch

MICRO_BATCHES = 6

dist = distinit.init(seed=42, seed_derivation="shared", deterministic=True)
if MICRO_BATCHES % dist.size != 0:
    raise SystemExit(f"{dist.size} ranks cannot share {MICRO_BATCHES} micro-batches equally")
distinit.torch.init_process_group(dist)
text, steps = read_arguments()
model = LanguageModel().to(distinit.torch.device(dist))
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
leaves = distinit.leaves_of(dist, MICRO_BATCHES)

for step in range(steps):
    optimizer.zero_grad()
    for leaf in leaves:
        distinit.torch.seed_leaf(dist, step, leaf)
        with contextlib.nullcontext() if leaf == leaves[-1] else parallel.no_sync():
            (parallel(random_windows(text, 4)) / len(leaves)).backward()
    optimizer.step()
    distinit.torch.audit_module(distinit.Audit(dist), step, model)

torch.distributed.destroy_process_group()
