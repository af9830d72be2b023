"""A script for Horovod, in which only the import has changed."""

import hashlib

import torch

import distinit.horovod.torch as hvd

hvd.init()
torch.manual_seed(hvd.rank())
torch.set_num_threads(1)
device = torch.device("cuda", hvd.local_rank()) if torch.cuda.is_available() else "cpu"

points = torch.randn(960, 16, generator=torch.Generator().manual_seed(0))
data = torch.utils.data.TensorDataset(points, (points[:, :2].prod(dim=1) > 0).long())
sampler = torch.utils.data.DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())
loader = torch.utils.data.DataLoader(data, batch_size=16, sampler=sampler)

model = torch.nn.Sequential(
    torch.nn.Linear(16, 256), hvd.SyncBatchNorm(256), torch.nn.ReLU(), torch.nn.Linear(256, 2)
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * hvd.size(), momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

for epoch in range(3):
    sampler.set_epoch(epoch)
    losses = []
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    average = hvd.allreduce(torch.stack(losses).mean(), name="loss")
    if hvd.rank() == 0:
        print(f"epoch {epoch}: loss {average:.4f}")

weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
print(f"weights {hashlib.sha256(weights).hexdigest()[:32]}")
