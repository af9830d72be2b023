"""GradientSum with overlap, which acts only between hosts."""

import pytest


def train_in_every_way(leaves):
    """For each kind of loop body, the gradients of all steps without and with overlap."""
    import random
    import time

    import torch
    from torch.utils.checkpoint import checkpoint

    import distinit
    import distinit.torch

    dist = distinit.init(seed=3, seed_derivation="shared", intra_op_threads=1)
    delays = random.Random(dist.rank)

    def delay(_=None):
        time.sleep(delays.choice([0, 0, 0.001, 0.004]))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(3000, 64)
            self.experts = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3))
            self.never_used = torch.nn.Linear(3, 3)
            self.narrow = torch.nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
            self.wide = torch.nn.Parameter(torch.ones(64, dtype=torch.float64))
            self.transposed = torch.nn.Parameter(torch.randn(64, 64).t())

        def forward(self, call=lambda layer, values: layer(values)):
            values = self.words(torch.randint(3000, (16,)))
            # A leaf uses some experts twice and others not at all, in an order of its own.
            for index in torch.randint(3, (3,)):
                values = call(self.experts[index], values).tanh()
                values.register_hook(delay)
            values = (values * self.narrow * self.wide).float() @ self.transposed
            return (values @ self.words.weight.t()).logsumexp(1).mean()

    def twice(model, _step):
        model().backward()
        model().backward()

    def clipped(model, _step):
        model().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def edited_unseen(model, step):
        model().backward()
        if step == 2 and torch.rand(()) < 0.7:
            model.words.weight.grad.data[7, 7] += 1
            model.transposed.grad = None

    def recomputed(model, _step):
        model(lambda layer, values: checkpoint(layer, values, use_reentrant=True)).backward()

    def set_by_hand(model, _step):
        parameters = [model.words.weight, model.wide]
        for tensor, gradient in zip(
            parameters, torch.autograd.grad(model(), parameters), strict=True
        ):
            tensor.grad = gradient

    def plain(model, _step):
        model().backward()

    def train(body, overlap):
        torch.manual_seed(0)
        model = Model()
        gradients = distinit.torch.GradientSum(dist, model, leaves, unused="none", overlap=overlap)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        seen = []
        for step in range(4):
            delay()
            for _ in gradients.leaves(step, stream=""):
                body(model, step)
            optimizer.step()
            seen += [tensor.grad for tensor in model.parameters() if tensor.grad is not None]
        return distinit.fingerprint(seen)

    bodies = [plain, twice, clipped, edited_unseen, recomputed, set_by_hand]
    return {body.__name__: [train(body, False), train(body, True)] for body in bodies}


@pytest.mark.slow
def test_random_delays_and_any_loop_body_give_the_bits_without_overlap(job):
    (alone,) = job(1, train_in_every_way, 5).results
    assert all(without == overlapped for without, overlapped in alone.values())
    assert alone["plain"] != alone["edited_unseen"] != alone["clipped"]
    for layout in ("1+1", "2+1"):
        assert all(result == alone for result in job(layout, train_in_every_way, 5).results)


def go_through_a_job():
    import time
    from pathlib import Path

    import pytest
    import torch

    import distinit
    import distinit.torch

    dist = distinit.init(seed=3, seed_derivation="shared")
    model = torch.nn.Linear(1000, 1000)

    def backward(leaf):
        model(torch.full((1000,), leaf + 1.0)).sum().backward()

    def is_right(gradients, leaves=2):
        for leaf in gradients.leaves(0, stream=""):
            backward(leaf)
        return bool((model.weight.grad == leaves * (leaves + 1) / 2).all())

    def sends_within_the_leaf(overlap, patience):
        def sent():
            return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())

        distinit.barrier(dist)
        enough, end = sent() + 3_000_000, time.monotonic() + patience
        for leaf in distinit.torch.GradientSum(dist, model, 2, overlap=overlap).leaves(
            0, stream=""
        ):
            backward(leaf)
            while sent() < enough and time.monotonic() < end:
                time.sleep(0.001)
            has_sent = sent() >= enough
        return has_sent

    assert not sends_within_the_leaf(False, patience=0.2)
    assert sends_within_the_leaf(True, patience=60)

    gradients = distinit.torch.GradientSum(dist, model, 2, overlap=True)
    for leaf in gradients.leaves(0, stream=""):
        assert distinit.exact_sum(dist, 1) == 2, "a collective must not queue behind the sum"
        backward(leaf)

    for leaf in gradients.leaves(0, stream=""):
        if dist.rank == 0:
            backward(leaf)
        break
    assert model.weight.grad is None
    assert is_right(gradients)

    with pytest.raises(distinit.Error, match="a step cannot be -1"):
        for leaf in gradients.leaves(-dist.rank, stream=""):
            distinit.barrier(dist)
            backward(leaf)
    assert is_right(gradients)

    model.bias.data = torch.zeros(1000 if dist.rank == 0 else 1)
    with pytest.raises(distinit.Error, match="the ranks' modules differ"):
        is_right(gradients)
    model.bias.data = torch.zeros(1000)
    assert is_right(gradients)

    for leaf in distinit.torch.GradientSum(dist, model, 2).leaves(0, stream=""):
        backward(leaf)
    model.weight.grad.untyped_storage().resize_(0)

    # The sum keeps the floating-point mode in which the step began.
    tiny = torch.tensor(1e-45)
    for _ in distinit.torch.GradientSum(dist, model, 4, unused="none", overlap=True).leaves(0):
        model.bias.grad = tiny.expand(1000).clone()
        torch.set_flush_denormal(True)
    torch.set_flush_denormal(False)
    assert model.bias.grad.view(torch.int32)[0] == 4

    # Rank 1 has no leaf.
    assert is_right(distinit.torch.GradientSum(dist, model, 1, overlap=True), leaves=1)

    # The job must end although this step never does.
    globals()["held"] = held = gradients.leaves(1, stream="")
    next(held)
    distinit.finalize()
    return True


def test_gradients_leave_within_the_leaf_and_a_step_can_fail_or_be_left(job):
    assert job("1+1", go_through_a_job).results == [True, True]


def fail_in_a_leaf(fault):
    import time

    import torch

    import distinit
    import distinit.torch

    dist = distinit.init(seed_derivation="shared", collective_timeout=3)
    model = torch.nn.Linear(1000, 1000)
    for _ in distinit.torch.GradientSum(dist, model, 2, overlap=True).leaves(0):
        model(torch.ones(1000)).sum().backward()
        if dist.rank == 1 and fault == "raises":
            raise ValueError("a bad sample")
        if dist.rank == 1:
            time.sleep(600)


@pytest.mark.parametrize(
    ("fault", "message"), [("raises", "a bad sample"), ("hangs", "rank 1 (node1)")]
)
@pytest.mark.slow
def test_a_rank_that_fails_with_the_sum_in_flight_is_named(job, fault, message):
    outcome = job("1+1", fail_in_a_leaf, fault, status=None)
    assert message in outcome.err
    assert "GradientSum" in outcome.err
    assert outcome.results == []
