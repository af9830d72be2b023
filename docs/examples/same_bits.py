import torch
from language_model import LanguageModel, random_windows, read_arguments

import distinit.torch

MICRO_BATCHES = 6

dist = distinit.init(seed=42, seed_derivation="shared", deterministic=True)
text, steps = read_arguments()
model = LanguageModel().to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
gradients = distinit.torch.GradientSum(dist, model, MICRO_BATCHES)

for step in range(steps):
    optimizer.zero_grad()
    losses = []
    for _ in gradients.leaves(step):
        loss = model(random_windows(text, 4)) / MICRO_BATCHES
        loss.backward()
        losses.append(loss.item())
    optimizer.step()
    distinit.torch.audit_module(distinit.Audit(dist), step, model)
    mean = distinit.exact_sum(dist, losses)
    if step % 10 == 0 and dist.rank == 0:
        print(f"step {step} loss {mean:.4f}")
