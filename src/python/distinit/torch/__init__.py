"""distinit for PyTorch.

distinit.torch.broadcast_parameters(dist, model)
steps = distinit.torch.StepLoader(dist, loader, micro_batches=8)
gradients = distinit.torch.GradientSum(dist, model, 8)
for step in steps:
    for batch in gradients.micro_batches(step):
        (loss(batch) / step.size).backward()
    optimizer.step()
"""

import distinit_torch_hook
from distinit.torch._checkpoints import Checkpoints
from distinit.torch._clipping import clip_grad_norm_
from distinit.torch._data import BatchSampler, SeededDataset
from distinit.torch._gradients import GradientSum
from distinit.torch._loader import Step, StepLoader
from distinit.torch._process_group import init_process_group
from distinit.torch._rank import device, seed_leaf
from distinit.torch._state import audit_module, broadcast_parameters

__all__ = [
    "BatchSampler",
    "Checkpoints",
    "GradientSum",
    "SeededDataset",
    "Step",
    "StepLoader",
    "audit_module",
    "broadcast_parameters",
    "clip_grad_norm_",
    "device",
    "init_process_group",
    "seed_leaf",
]

# PyTorch has done this itself, unless its entry points are switched off or not installed.
distinit_torch_hook.install()
