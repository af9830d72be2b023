"""Each pair of ranks holds one model between them, and the pairs share the micro-batches.

It prints the same fingerprint on any even number of ranks.
"""

import torch
from torch import nn

import distinit.torch

SHARDS, MICRO_BATCHES, STEPS = 2, 6, 40
INPUTS, HIDDEN = 8, 64

dist = distinit.init(seed_derivation="shared", deterministic=True)
if dist.size % SHARDS != 0:
    raise SystemExit(f"{dist.size} ranks cannot form pairs; start an even number")
pair = dist.split(dist.rank // SHARDS, name="pair")
replicas = dist.split(dist.rank % SHARDS, name="replicas")
assert pair is not None and replicas is not None


def summed_over(group: distinit.Group, partial: torch.Tensor) -> torch.Tensor:
    """The sum of the ranks' partial outputs. Its gradient flows to this rank's part unchanged."""
    total: torch.Tensor = distinit.allreduce(group, partial.detach().clone())
    return total + (partial - partial.detach())


# All ranks draw the whole model. Each keeps some outputs of the first layer (column-parallel) and
# the matching inputs of the second (row-parallel).
first = torch.randn(HIDDEN, INPUTS) / INPUTS**0.5
second = torch.randn(1, HIDDEN) / HIDDEN**0.5
model = nn.ParameterDict(
    {
        "first": first.chunk(SHARDS, dim=0)[pair.rank].clone(),
        "second": second.chunk(SHARDS, dim=1)[pair.rank].clone(),
    }
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
gradients = distinit.torch.GradientSum(replicas, model, MICRO_BATCHES)

for step in range(STEPS):
    losses = []
    # Both ranks of a pair get the same leaves, and so draw the same samples.
    for _ in gradients.leaves(step):
        inputs = torch.randn(16, INPUTS)
        hidden = torch.relu(inputs @ model["first"].T)
        outputs = summed_over(pair, hidden @ model["second"].T)
        loss = (outputs - inputs.abs().mean(1, keepdim=True)).square().mean() / MICRO_BATCHES
        loss.backward()
        losses.append(loss.item())
    optimizer.step()
    mean = distinit.exact_sum(replicas, losses)
    if (step % 10 == 0 or step == STEPS - 1) and dist.rank == 0:
        print(f"step {step} loss {mean:.4f}")

whole = [distinit.allgather(pair, model["first"]), distinit.allgather(pair, model["second"].T)]
if dist.rank == 0:
    print(f"fingerprint {distinit.fingerprint(whole)}")
