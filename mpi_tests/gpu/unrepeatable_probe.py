"""A script for `distinit check --torch`, in which one kernel of the GPU does not repeat."""

import torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
weights = torch.nn.Parameter(torch.ones(4, device=device))
optimizer = torch.optim.SGD([weights], lr=0.1)
values = torch.randn(1 << 20).mul(3).exp().to(device)
bins = torch.randint(4, values.shape).to(device)
for _ in range(3):
    # A GPU adds these with atomic operations, in whatever order its threads arrive.
    totals = torch.zeros(4, device=device).index_add_(0, bins, values)
    optimizer.zero_grad()
    (weights * totals).sum().backward()
    optimizer.step()
