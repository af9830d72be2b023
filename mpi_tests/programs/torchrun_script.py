"""A script written for torchrun, which knows nothing of distinit."""

import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo", init_method="env://")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
sys.stdout.write(
    f"rank={dist.get_rank()} sum={total.item()} local={os.environ['LOCAL_RANK']} "
    f"threads={torch.get_num_threads()}\n"
)
dist.destroy_process_group()
