"""distinit for PyTorch.

distinit.torch.broadcast_parameters(dist, model)
gradients = distinit.torch.GradientSum(dist, model, leaves=8)
for step in range(steps):
    for leaf in gradients.leaves(step):
        loss(step, leaf).backward()
    optimizer.step()
    distinit.torch.audit_module(audit, step, model)
"""

from distinit.torch._data import BatchSampler, SeededDataset
from distinit.torch._gradients import GradientSum
from distinit.torch._process_group import init_process_group
from distinit.torch._rank import device, seed_leaf
from distinit.torch._state import audit_module, broadcast_parameters

__all__ = [
    "BatchSampler",
    "GradientSum",
    "SeededDataset",
    "audit_module",
    "broadcast_parameters",
    "device",
    "init_process_group",
    "seed_leaf",
]
