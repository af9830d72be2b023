"""What micro-batches add to a Trainer's attributes. test_trl.py covers several ranks."""

import copy
import random
from collections import Counter, defaultdict

import numpy
import pytest
import torch

import distinit


class Owner:
    merged_attributes = ("count", "total", "tables", "recent", "words")

    def __init__(self):
        self.count, self.total = 0, torch.zeros(2)
        self.tables = {"train": defaultdict(list), "eval": {}}
        self.recent, self.words, self.other = [[]], Counter(), torch.zeros(())

    def run_micro_batch(self, seed):
        draws = random.Random(seed)
        for _ in range(draws.randrange(4)):
            self.count += draws.randrange(5)
            self.total += draws.randrange(5)
            self.tables["train"][draws.choice("abc")].append(numpy.float64(draws.random()))
            self.tables["eval"].setdefault(draws.choice("ab"), []).append(("text", seed))
            self.recent = [*self.recent, draws.random()]
            self.words[draws.choice("xyz")] += 1

    def values(self):
        return {**vars(self), "total": self.total.tolist(), "other": None}


@pytest.fixture
def merger_of(dist):
    from distinit.transformers._merged import MergedAttributes

    return lambda owner: MergedAttributes(owner, dist)


@pytest.mark.parametrize("seed", range(20))
def test_merging_gives_what_one_process_would_have(merger_of, seed):
    plain, owner = Owner(), Owner()
    merger, table = merger_of(owner), owner.tables["train"]
    for step in range(3):
        at_start, all_changes = copy.deepcopy(owner.values()), []
        for index in range(4):
            plain.run_micro_batch(f"{seed} {step} {index}")
            with merger.recording() as changes:
                owner.run_micro_batch(f"{seed} {step} {index}")
            assert owner.values() == at_start
            all_changes.append(changes)
        for changes in all_changes:
            merger.apply(changes)
        assert owner.values() == plain.values() != at_start or not any(all_changes)
    assert owner.tables["train"] is table

    resumed = Owner()
    merger_of(resumed).load_state_dict(merger.state_dict())
    for each in (resumed, plain):
        each.run_micro_batch("after the resume")
    assert resumed.values() == plain.values() != Owner().values()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda owner: owner.other.add_(1), "changed the attribute 'other'"),
        (lambda owner: owner.recent.append({1}), "'recent' .* put a set"),
        (lambda owner: owner.recent[0].append(1), "changed or removed an item"),
        (lambda owner: owner.recent.pop(), "changed or removed an item"),
        (lambda owner: setattr(owner, "total", torch.zeros(3)), "changed the shape"),
        (lambda owner: setattr(owner, "count", numpy.zeros(3)), "put a ndarray"),
    ],
)
def test_what_cannot_be_merged_is_refused(merger_of, misuse, message):
    merger = merger_of(owner := Owner())
    with pytest.raises(distinit.Error, match=message), merger.recording():
        misuse(owner)
