"""A teacher and a contrastive loss under `GradientSum`, compared with stock DDP."""

import pytest


def train_beside_ddp():
    """For each model: the weights under distinit, under stock DDP, and without the feature."""
    import copy

    import torch
    import torch.distributed.nn.functional as with_gradients
    from torch import nn

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    distinit.torch.init_process_group(dist)
    data = torch.randn(4, dist.size, 5, 3)

    class Byol(nn.Module):
        def __init__(self, has_feature):
            super().__init__()
            self.student = nn.Linear(3, 3)
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)
            self.register_buffer("center", torch.zeros(3))
            self.rate = 0.3 if has_feature else 0

        def forward(self, x):
            for old, new in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                old.data.lerp_(new.data, self.rate)
            target = self.teacher(x.flip(1)) - self.center
            self.center = self.center.lerp(target.mean(0), self.rate)
            return (self.student(x) - target).square().mean()

    class Contrastive(nn.Module):
        def __init__(self, has_feature):
            super().__init__()
            self.encoder, self.gathers = nn.Linear(3, 3), has_feature

        def forward(self, x):
            queries, keys = self.encoder(x), self.encoder(x.sin())
            labels = torch.arange(len(x))
            if self.gathers:
                keys = torch.cat(with_gradients.all_gather(keys))
                labels += len(x) * dist.rank
            return nn.functional.cross_entropy(queries @ keys.T, labels)

    def train(kind, has_feature, under_ddp):
        torch.manual_seed(0)
        model = kind(has_feature)
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        if under_ddp:
            wrapped = nn.parallel.DistributedDataParallel(model)
        else:
            gradients = distinit.torch.GradientSum(dist, model, dist.size)
        for step, batches in enumerate(data):
            if under_ddp:
                optimizer.zero_grad()
                wrapped(batches[dist.rank]).backward()
            else:
                for leaf in gradients.leaves(step):
                    (model(batches[leaf]) / dist.size).backward()
            optimizer.step()
        return torch.cat([tensor.flatten() for tensor in model.state_dict().values()]).tolist()

    ways = [(True, False), (True, True), (False, False)]
    results = {kind.__name__: [train(kind, *way) for way in ways] for kind in (Byol, Contrastive)}

    # Gloo adds these in another order.
    terms = torch.tensor([2.0**24, 1, -(2.0**24)]).repeat(99)
    for _ in distinit.torch.GradientSum(dist, nn.Linear(1, 1), dist.size).leaves(0):
        total = terms.roll(dist.rank)
        torch.distributed.all_reduce(total)
    results["has our order"] = total.equal(distinit.allreduce(dist, terms.roll(dist.rank)))
    torch.distributed.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def beside_ddp(job):
    return job(3, train_beside_ddp).results


@pytest.mark.parametrize("model", ["Byol", "Contrastive"])
def test_a_teacher_and_a_contrastive_loss_follow_stock_ddp(beside_ddp, model):
    _, under_ddp, without_feature = beside_ddp[0][model]
    for results in beside_ddp:
        assert results[model][0] == pytest.approx(under_ddp, abs=1e-6)
    assert without_feature != pytest.approx(under_ddp, abs=1e-3)


def test_a_collective_in_a_micro_batch_adds_in_our_order(beside_ddp):
    assert [results["has our order"] for results in beside_ddp] == [True] * 3
