"""What micro-batches add to a Trainer's attributes. test_trl.py covers several ranks."""

import copy
import random
from collections import Counter, defaultdict, deque

import numpy
import pytest
import torch

import distinit


class Owner:
    merged_attributes = ("count", "total", "tables", "recent", "words")

    def __init__(self):
        self.count, self.total = 0, torch.zeros(2)
        self.tables = {"train": defaultdict(list), "eval": {}}
        self.recent, self.words, self.other = deque(maxlen=3), Counter(), []

    def run_micro_batch(self, seed):
        draws = random.Random(seed)
        for _ in range(draws.randrange(4)):
            self.count += draws.randrange(5)
            self.total += draws.randrange(5)
            self.tables["train"][draws.choice("abc")].append(numpy.float64(draws.random()))
            self.tables["eval"].setdefault(draws.choice("ab"), []).append(("text", seed))
            self.recent.append(draws.random())
            self.words[draws.choice("xyz")] += 1

    def values(self):
        return {**vars(self), "total": self.total.tolist()}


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


def test_an_attribute_that_is_not_declared_or_cannot_be_saved_is_refused(merger_of):
    merger = merger_of(owner := Owner())
    with pytest.raises(distinit.Error, match="attribute 'other'"), merger.recording():
        owner.other.append(1.0)
    with pytest.raises(distinit.Error, match="cannot hold a set"), merger.recording():
        owner.recent.append({1})
