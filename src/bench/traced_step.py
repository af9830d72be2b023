"""Times the steps of a small transformer, with or without the tracer of `check --torch`."""

import argparse
import json
import os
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
    window = {"step": TRACED_STEP, "batch": None, "filling": 0} if tracer == "full" else None
    settings = {"steps": None, "sketches": tracer == "tolerance", "window": window}
    os.environ["_DISTINIT_TRACER"] = json.dumps({"folder": folder.name, **settings})
    sys.path.insert(0, str(Path(__file__).parents[1] / "python/tracer"))
    import distinit_tracer.record

    distinit_tracer.record.start()

import small_transformer  # noqa: E402
import torch  # noqa: E402

torch.set_num_threads(1)
model = small_transformer.make_model()
optimizer = torch.optim.AdamW(model.parameters())

seconds, last = [], time.perf_counter()
for tokens in torch.utils.data.DataLoader(
    small_transformer.make_tokens(STEPS), small_transformer.SAMPLES
):
    optimizer.zero_grad()
    small_transformer.loss_of(model, tokens).backward()
    optimizer.step()
    seconds.append(time.perf_counter() - last)
    last = time.perf_counter()

# The full tracer records the operators of one step only. The first two steps are a warm-up.
step = seconds[TRACED_STEP] if tracer == "full" else statistics.median(seconds[2:])
print(f"median step {1000 * step:.1f} ms")
small_transformer.print_peak_memory()
