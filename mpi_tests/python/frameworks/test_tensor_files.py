"""`check --output` on files of tensors, which this process writes and the runs only copy."""

import argparse
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

sys.path.insert(0, str(Path(__file__).parents[3] / "src/tracer"))
from distinit_tracer.compare import tensor_files

WRITERS = {
    ".pt": torch.save,
    ".safetensors": safetensors.torch.save_file,
    ".npz": lambda tensors, path: np.savez_compressed(path, **tensors),
}


def state(change=0.0):
    weight = torch.arange(12.0).view(3, 4)
    weight[1, 1] += change
    return {"count": torch.tensor([3]), "bias": torch.ones(4).half(), "weight": weight}


@pytest.fixture
def compare(tmp_path):
    def answer(one, other, suffix=".pt", tolerance=None):
        paths = [str(tmp_path / f"{name}{suffix}") for name in "ab"]
        for value, path in zip((one, other), paths, strict=True):
            WRITERS[suffix](value, path)
        return tensor_files.compare(*paths, suffix, tolerance)

    return answer


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_command_names_the_tensor_and_passes_equal_values_and_rounding(
    run, build, tmp_path, suffix
):
    def check(other, *flags, status):
        WRITERS[suffix](state(), tmp_path / f"0{suffix}")
        WRITERS[suffix](other, tmp_path / f"1{suffix}")
        (tmp_path / "next").write_text("0")
        script = f"cp $(cat next){suffix} out{suffix.upper()}; echo 1 >next"
        flags = ["--layouts=1", "--json", f"--output=out{suffix.upper()}", *flags]
        command = [build / "bin/distinit", "check", *flags, "--", "sh", "-c", script]
        return json.loads(run(command, cwd=tmp_path, status=status).out)

    assert check(dict(reversed(state().items())), status=0)["verdict"] == "identical"
    assert "first in 'weight': its float32[3, 4] values" in check(state(1e-4), status=1)["summary"]
    assert check(state(1e-4), "--tolerance=1e-4", status=0)["verdict"] == "within_tolerance"
    assert check(state(0.1), "--tolerance=1e-4", status=1)["verdict"] == "does_not_repeat"


def test_no_code_from_a_pickle_runs(compare, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    def checkpoint(rate):
        return {"payload": Payload(), "options": argparse.Namespace(rate=rate), **state()}

    assert compare(checkpoint(1), checkpoint(1)) == {"tensors": 3}
    assert compare(checkpoint(1), checkpoint(2))["name"] == "options/rate"
    objects = {"array": np.array([Payload()], dtype=object)}
    assert compare(objects, objects, ".npz") == {"tensors": 1}
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("seed", range(30))
def test_a_saved_view_is_compared_by_its_own_elements(compare, seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.bfloat16, torch.float64, torch.int16, torch.uint16, torch.bool])
    cut = tuple(slice(draw.randrange(2), None, draw.randint(1, 2)) for _ in range(3))
    order = draw.sample(range(3), 3)
    one, other = torch.zeros(3, 4, 5, dtype=dtype), torch.zeros(3, 4, 5, dtype=dtype)
    other[tuple(draw.randrange(size) for size in other.shape)] = 1
    one, other = (tensor[cut].permute(order) for tensor in (one, other))
    assert ("name" in compare([one], [other])) == (one.tolist() != other.tolist())


def test_what_is_no_rounding_is_never_tolerated(compare):
    for change in (
        {"count": torch.tensor([4])},
        {"bias": torch.ones(4)},
        {"extra": 1},
        {"weight": torch.full((3, 4), torch.nan)},
    ):
        assert not compare(state(), state() | change, tolerance=0.5)["is_tolerated"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_damaged_file_gets_an_answer_and_is_never_taken_for_the_whole_one(tmp_path, suffix):
    whole, damaged, draw = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", random.Random(0)
    WRITERS[suffix](state(), whole)
    data = whole.read_bytes()
    for _ in range(100):
        at = draw.randrange(len(data))
        damaged.write_bytes(data[:at])
        assert "failure" in tensor_files.compare(str(whole), str(damaged), suffix, None)
        damaged.write_bytes(data[:at] + draw.randbytes(1) + data[at + 1 :])
        assert tensor_files.compare(str(whole), str(damaged), suffix, None).keys() & {
            "failure",
            "tensors",
        }
