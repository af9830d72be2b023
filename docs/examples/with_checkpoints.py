"""A loop that resumes by itself. With --kill-at, a rank is killed once, to show that.

distinit run -n 3 --max-restarts 1 with_checkpoints.py --folder killed --kill-at 25
distinit run -n 1 with_checkpoints.py --folder undisturbed
"""

import argparse
import os
import signal

import torch

import distinit.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="checkpoints")
parser.add_argument("--kill-at", type=int, metavar="STEP")
options = parser.parse_args()

dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
points = torch.randn(640, 8)
data = torch.utils.data.TensorDataset(points, points.sum(1, keepdim=True).sin())
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
model.to(device := distinit.torch.device(dist))
optimizer = torch.optim.AdamW(model.parameters())
steps = distinit.torch.StepLoader(dist, torch.utils.data.DataLoader(data, 8, shuffle=True), 4)
gradients = distinit.torch.GradientSum(dist, model, 4)

state = {"model": model, "optimizer": optimizer, "loader": steps}
with distinit.torch.Checkpoints(dist, options.folder, state, every=10) as checkpoints:
    is_first_start = checkpoints.resume() == 0
    while steps.epoch < 3:
        for step in steps:
            for inputs, targets in gradients.micro_batches(step):
                loss = torch.nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
                (loss / step.size).backward()
            optimizer.step()
            checkpoints.save(step.number + 1)
            if is_first_start and step.number == options.kill_at and dist.rank == dist.size - 1:
                os.kill(os.getpid(), signal.SIGKILL)

if dist.rank == 0:
    print("weights", distinit.fingerprint(model.state_dict()))
