"""Uses the PyTorch layer of distinit 0.1.0.

PyTorch's kernels differ among processors. So what is printed comes only from multiplying by powers
of two and adding two numbers at a time, which all of them round alike, and not from its generator.
"""

import random

import torch

import distinit
import distinit.torch

dist = distinit.init(seed=42, deterministic=True, gpus="none")


def show(name, *values):
    if dist.rank == 0:
        print(f"{name}:", *values)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 17

    def __getitem__(self, index):
        stream = distinit.RandomStream(random.getrandbits(64), "sample").for_seed(index)
        return stream.fill(torch.empty(4, 6), distinit.Normal())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((4, 6), dist.rank + 1.0))
        self.wide = torch.nn.Parameter(torch.zeros(4, 6, dtype=torch.float64))
        self.narrow = torch.nn.Parameter(torch.zeros(4, 6, dtype=torch.bfloat16))
        self.unused = torch.nn.Parameter(torch.ones(3))
        self.frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
        self.register_buffer("count", torch.tensor([dist.rank + 5]))


model = Model().to(distinit.torch.device(dist=dist))
distinit.torch.broadcast_parameters(dist=dist, module=model, root=0)
audit = distinit.Audit(dist)

# The second step is short, so that four of its leaves are empty.
sampler = distinit.Sampler(dist, 17, batch_size=14, leaves=7)
batch_sampler = distinit.torch.BatchSampler(dist=dist, sampler=sampler, steps=range(3))
dataset = distinit.torch.SeededDataset(dist=dist, dataset=Samples())
batches = iter(torch.utils.data.DataLoader(dataset, batch_sampler=batch_sampler))
gradients = distinit.torch.GradientSum(dist=dist, module=model, leaves=sampler, name="gradients")
show("leaves", list(gradients.my_leaves()), len(batch_sampler), len(dataset))

for step in range(3):
    for leaf in gradients.leaves(step=step):
        batch = next(batches)
        audit.record(step, "inputs", leaf, batch)
        inputs = (batch[0] + batch[-1]) * 2 ** (random.getrandbits(2) - 2)
        (model.weight * inputs).sum().backward()
        if leaf % 2 == 0:
            (model.wide * inputs.double()).sum().backward()
            (model.narrow * inputs.bfloat16()).sum().backward()
    with torch.no_grad():
        for parameter in (model.weight, model.wide, model.unused):
            parameter -= 0.125 * parameter.grad
    distinit.torch.audit_module(audit=audit, step=step, module=model)
    show("gradients", distinit.fingerprint([model.weight.grad, model.wide.grad, model.narrow.grad]))
    show("state", distinit.fingerprint(model.state_dict()))

counted = distinit.torch.GradientSum(dist, model, 2)
for _ in counted.leaves(3):
    model.unused.sum().backward()
show("counted", model.unused.grad.tolist(), model.frozen.grad)

tree = distinit.TreeSum(dist, 7, 3, torch.bfloat16)
for leaf in tree.my_leaves():
    tree.add(leaf, torch.tensor([leaf, 256, 0.5], dtype=torch.bfloat16))
show("bfloat16", tree.finish(torch.empty(3, dtype=torch.bfloat16)).tolist())

distinit.torch.seed_leaf(dist=dist, step=1, leaf=2)
first = torch.rand(8)
distinit.torch.seed_leaf(dist, 1, 2)
show("seeded alike", first.equal(torch.rand(8)), random.getrandbits(32))
