"""The option spot_check."""

import collections
import io
import itertools
import random

import pytest
import torch

from distinit.torch import _dealing
from distinit.torch._restoring import model_restored
from distinit.torch._spot_check import choose_ranks, find_suspects


def train(interval, steps, cases):
    """Each case says whether the model is sharded, and which rank goes wrong in which way."""
    import functools
    import os
    from pathlib import Path

    import torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared", spot_check=interval)
    distinit.torch.init_process_group(dist, "distinit")

    def run(name, is_sharded, fault, faulty_rank, first_faulty_step):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
        for layer in (model[0], model) if is_sharded else ():
            fully_shard(layer)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(torch.randn(steps * 12, 4), 3, shuffle=True)
        gradients = distinit.torch.GradientSum(dist, model, 4, overlap=True)
        every = 1 if fault else steps
        saver = distinit.torch.Checkpoints(dist, name, {"model": model}, keep=9, every=every)
        distinit.torch.Checkpoints(dist, f"{name}-archive", {"model": model}).close()
        losses, flips = [], []

        def flip_one_bit(gradient):
            flips.append(True)
            flipped = gradient.clone()
            flipped.view(torch.int32).view(-1)[0] ^= 1
            return flipped

        def watch_weight(layer, _inputs):
            is_due = dist.rank == faulty_rank and step.number >= first_faulty_step
            if is_due and (fault == "always" or (fault == "once" and not flips)):
                hooks.append(layer.weight.register_hook(flip_one_bit))

        model[3].register_forward_pre_hook(watch_weight)
        for step in distinit.torch.StepLoader(dist, loader, 4):
            for batch in gradients.micro_batches(step):
                hooks = []
                noise = os.urandom(2)[0] + os.urandom(2)[1] / 256 if fault == "random" else 1
                loss = (model(batch.mul_(2)) * noise).square().mean()
                loss.backward()
                for hook in hooks:
                    hook.remove()
                losses += [] if gradients.is_repeat else [loss.item()]
            optimizer.step()
            saver.save(step.number + 1)
        saver.close()
        total = distinit.exact_sum(dist, torch.tensor(losses, dtype=torch.float64))
        return distinit.fingerprint(model.state_dict()), float(total)

    runs = {name: functools.partial(run, name, *case) for name, case in cases.items()}
    return runs | {"files": lambda: sorted(path.name for path in Path().glob("lasting/*step-*"))}


HEALTHY = {"healthy": (False, None, None, 0), "sharded": (True, None, None, 0)}


def test_healthy_steps_keep_their_bits_and_a_flipped_bit_names_its_rank(job):
    faults = {
        # Step 3 is the second check of rank 0's micro-batch, and rank 2 repeats it.
        "owner": (False, "once", 0, 3),
        "checker": (False, "once", 2, 3),
        "lasting": (True, "always", 1, 5),
        "random": (False, "random", None, 0),
    }
    [expected] = job(1, train, 0, 8, HEALTHY, tries_cases=True).results
    for result in job(3, train, 1, 8, HEALTHY | faults, tries_cases=True).results:
        assert [result[name] for name in HEALTHY] == [expected[name] for name in HEALTHY]
        for name in ("owner", "checker", "lasting"):
            assert f"rank {faults[name][2]} (" in result[name].split("computes wrongly")[0][-40:]
            assert "'3.weight'" in result[name]
        assert "not deterministic" in result["random"]
        assert "unchecked since step 4" in result["lasting"]
        assert result["files"] == ["step-1", "step-2", "step-3", "step-4", "suspect-step-5.1"]


@pytest.mark.slow
def test_two_hundred_checked_steps_raise_no_alarm(job):
    [expected] = job(1, train, 0, 200, HEALTHY, tries_cases=True).results
    [shorter] = job(1, train, 0, 199, HEALTHY, tries_cases=True).results
    for layout in (1, 2, 5, "2+1"):
        for result in job(layout, train, 1, 200, HEALTHY, tries_cases=True).results:
            for name in HEALTHY:
                assert result[name] == expected[name] != shorter[name], (layout, name)


@pytest.mark.parametrize("seed", range(30))
def test_the_checks_reach_every_rank_and_use_other_hosts(seed):
    draws = random.Random(seed)
    nodes = sorted(draws.randrange(4) for _ in range(draws.randint(3, 9)))
    working, start = range(draws.randint(1, len(nodes))), draws.randrange(100)
    choices = [choose_ranks(start + index, working, nodes) for index in range(len(nodes))]
    assert {owner for owner, _, _ in choices} == set(working)
    assert {rank for ranks in choices for rank in ranks[:2]} == set(range(len(nodes)))
    for ranks in choices:
        assert len(set(ranks)) == 3
        if len(working) == len(nodes):
            assert len({nodes[rank] for rank in ranks}) == min(3, len(set(nodes)))


@pytest.mark.parametrize("seed", range(20))
def test_a_sent_batch_keeps_its_strides_and_shared_memory_but_not_its_whole_base(seed):
    draws = random.Random(seed)
    base = torch.arange(1e5).view(1000, 10, 10)
    start, step = draws.randrange(990), draws.randint(1, 3)
    view = base[start : start + 4, draws.randrange(5) :, ::step].permute(draws.sample(range(3), 3))
    message = _dealing.serialized({0: [view, view[:1].expand(3, -1, -1), view.sum()]})
    first, second, total = torch.load(io.BytesIO(message))[0]
    assert len(message) < base.nbytes / 20
    assert first.equal(view) and first.stride() == view.stride() and total == view.sum()
    assert first.storage_offset() % 64 == view.storage_offset() % 64
    first.zero_()
    assert not second.any() and view.any()


def test_a_repeat_leaves_no_trace_in_containers_or_in_an_expanded_buffer():
    model = torch.nn.Linear(1, 1)
    row = torch.arange(4.0)
    model.register_buffer("positions", row.expand(4, 4))
    model.outputs, model.seen = collections.defaultdict(list, old=[1]), {1}
    with model_restored(model):
        row += 1
        model.outputs["old"].append(2)
        model.outputs["new"].append(3)
        model.seen.add(2)
    assert (model.outputs, model.seen) == ({"old": [1]}, {1})
    assert model.positions.tolist() == [[0, 1, 2, 3]] * 4


@pytest.mark.parametrize(
    ("results", "suspects"),
    [
        (["ba", "aa", "a"], [0]),
        (["bc", "aa", "a"], [0]),
        (["aa", "bb", "a"], [1]),
        (["aa", "ba"], [1]),
        (["aa", "bb"], [0, 1]),
        (["ab", "cd", "e"], []),
        (["aa", "bb", "c"], []),
        (["ab", "ba", "a"], []),
        (["aba"], []),
    ],
)
def test_only_a_rank_that_departs_from_an_agreed_result_is_blamed(results, suspects):
    for names in itertools.permutations(range(len(results))):
        by_rank = {name: list(results[index]) for index, name in enumerate(names)}
        assert sorted(find_suspects(by_rank)) == sorted(names[index] for index in suspects)
