"""Times the steps of a small transformer, with or without the tracer of `check --torch`."""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

STEPS, TRACED_STEP = 12, 6

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tracer", choices=["none", "light", "tolerance", "full"])
tracer = parser.parse_args().tracer
folder = tempfile.TemporaryDirectory()
if tracer != "none":
    window = {"step": TRACED_STEP, "filling": 0} if tracer == "full" else None
    settings = {"steps": None, "measures": tracer == "tolerance", "window": window}
    os.environ["_DISTINIT_TRACER"] = json.dumps({"folder": folder.name, **settings})
    sys.path.insert(0, str(Path(__file__).parents[1] / "tracer"))
    import distinit_tracer.record

    distinit_tracer.record.start()

import torch  # noqa: E402

torch.manual_seed(0)
torch.set_num_threads(1)
layers = [torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
model = torch.nn.Sequential(torch.nn.Embedding(8192, 256), *layers, torch.nn.Linear(256, 8192))
optimizer = torch.optim.AdamW(model.parameters())

seconds, last = [], time.perf_counter()
for tokens in torch.utils.data.DataLoader(torch.randint(8192, (4 * STEPS, 65)), 4):
    optimizer.zero_grad()
    logits = model(tokens[:, :-1])
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    seconds.append(time.perf_counter() - last)
    last = time.perf_counter()

step = seconds[TRACED_STEP] if tracer == "full" else statistics.median(seconds[2:])
print(f"median step {1000 * step:.1f} ms")
print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
