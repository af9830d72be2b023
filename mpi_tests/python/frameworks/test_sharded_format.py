"""Version 1 of a sharded checkpoint's folder. Three ranks saved `stored_shards`; never edit it."""

import shutil
from pathlib import Path

import pytest
import torch

import distinit
from distinit.torch._sharding import storage

STORED = Path(__file__).with_name("stored_shards")


def test_a_stored_folder_opens_whole(dist):
    state = storage.load(dist, STORED, torch.nn.Module())
    weight = torch.arange(10.0).view(5, 2)
    # The bias has two rows, so the third rank's shard was empty.
    tensors = {
        "weight": weight,
        "bias": torch.tensor([-1, -2]).bfloat16(),
        "count": torch.tensor(7),
    }
    torch.testing.assert_close(state.pop("model"), tensors, rtol=0, atol=0)
    moments = {0: {"exp_avg": weight / 4}}
    torch.testing.assert_close(state["optimizer"].pop("state"), moments, rtol=0, atol=0)
    assert state == {"optimizer": {"param_groups": [{"lr": 0.5, "betas": (0.9, 0.99)}]}, "step": 3}


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp", "distinit_outline.pt"])
@pytest.mark.parametrize("kept_bytes", [None, 0, 300])
def test_a_missing_or_cut_file_is_refused(dist, tmp_path, name, kept_bytes):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    (folder / name).unlink()
    if kept_bytes is not None:
        (folder / name).write_bytes((STORED / name).read_bytes()[:kept_bytes])
    with pytest.raises(distinit.Error, match="cannot read the sharded checkpoint"):
        storage.load(dist, folder, torch.nn.Module())


def test_a_later_version_is_refused(dist, tmp_path):
    torch.save({"version": 2}, tmp_path / "distinit_outline.pt")
    with pytest.raises(distinit.Error, match=r"has version 2, .* upgrade distinit"):
        storage.load(dist, tmp_path, torch.nn.Module())
