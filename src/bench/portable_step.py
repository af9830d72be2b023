"""Times the steps of a model on one thread, to compare them with and without `portable`."""

import argparse
import statistics
import time

import small_transformer
import torch
import torchvision

STEPS = 6

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=["transformer", "resnet-224", "resnet-32"])
parser.add_argument("dtype", choices=["float32", "bfloat16"])
arguments = parser.parse_args()
torch.set_num_threads(1)

is_transformer = arguments.model == "transformer"
model = small_transformer.make_model() if is_transformer else torchvision.models.resnet18()
optimizer = torch.optim.AdamW(model.parameters())
tokens = small_transformer.make_tokens(1)
images = torch.randn((32, 3, 32, 32) if arguments.model == "resnet-32" else (4, 3, 224, 224))

seconds = []
for _ in range(STEPS if arguments.dtype == "float32" else 3):
    start = time.perf_counter()
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled=arguments.dtype == "bfloat16"):
        loss = small_transformer.loss_of(model, tokens) if is_transformer else model(images).mean()
    loss.backward()
    optimizer.step()
    seconds.append(time.perf_counter() - start)
print(f"median step {1000 * statistics.median(seconds[1:]):.1f} ms")
