"""Prints how long `init_process_group(BACKEND)` and a first barrier take, under torchrun."""

import sys
import time

import torch
import torch.distributed

start = time.perf_counter()
if sys.argv[1] == "distinit":
    import distinit.torch  # noqa: F401
torch.distributed.init_process_group(sys.argv[1])
torch.distributed.barrier()
seconds = torch.tensor(time.perf_counter() - start)

# The last rank to arrive has the shortest time, since it has waited for no other's imports.
torch.distributed.all_reduce(seconds, torch.distributed.ReduceOp.MIN)
if torch.distributed.get_rank() == 0:
    print(f"start-up {1000 * seconds:.1f} ms")
torch.distributed.destroy_process_group()
