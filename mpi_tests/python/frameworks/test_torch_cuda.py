"""PyTorch's real CUDA tensors, streams, allocator and autograd, on the mock GPUs."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

PROBE = Path(__file__).parents[2] / "gpu/torch_probe.py"


@pytest.fixture
def mocks(build):
    """Their libraries come first, and NVIDIA's own serve whatever else PyTorch links."""
    folder = build / "mpi_tests/mocks"
    nvidia = Path(importlib.util.find_spec("torch").origin).parents[1] / "nvidia"
    runtimes = list(folder.glob("cuda/libcudart.so.*"))
    real = [path for runtime in runtimes for path in nvidia.glob(f"*/lib/{runtime.name}")]
    if not real:
        pytest.skip("this build and PyTorch have no CUDA runtime in common")
    preloaded = [*runtimes, folder / "cuda/libnccl.so.2", *real, nvidia / "nccl/lib/libnccl.so.2"]
    return {
        "LD_LIBRARY_PATH": f"{folder}/nvml:{folder}/cuda",
        "LD_PRELOAD": ":".join(map(str, preloaded)),
    }


@pytest.fixture
def run_probe(launch, mocks):
    def run_probe(layout, command, *settings, script=PROBE):
        settings += tuple(f"{name}={value}" for name, value in mocks.items())
        return launch(layout, "env", *settings, sys.executable, script, command)

    return run_probe


@pytest.mark.parametrize(
    "layout",
    ["2", pytest.param("1", marks=pytest.mark.slow), pytest.param("2+1", marks=pytest.mark.slow)],
)
def test_tensors_on_gpus_give_the_bits_of_the_cpu(run_probe, layout):
    outcome = run_probe(layout, "values")
    assert "49 results have the CPU's bits" in outcome.out
    on_gpus, on_cpu = outcome.err.split("the same on the CPU")
    assert "through the host" not in on_gpus
    assert on_cpu.count("through the host") == 1
    assert "its parameters are not all on distinit.torch.device()" in on_cpu


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_steady_step_waits_once_and_keeps_its_data_on_the_gpu(run_probe, ranks):
    costs = json.loads(run_probe(ranks, "", script=PROBE.with_name("step_costs.py")).out)
    overlapped, plain = costs["with overlap"], costs["without overlap"]
    assert overlapped["waits"] == plain["waits"] == costs["audit"]["waits"] - 1 == 1
    assert costs["waits of the back end"] == 0
    # With overlap, the sum and the running statistics travel in a group of their own.
    assert (overlapped["exchanges"], plain["exchanges"]) == ((2, 4) if ranks > 1 else (3, 3))
    # Only hashes and counts reach the host. The smallest of the large tensors has 64 KiB.
    for counts in (overlapped, plain, costs["audit"]):
        assert 0 < counts["bytes to the host"] < 500
    assert overlapped["keeps its addresses"]
    assert costs["other streams"]
    assert costs["NaN"] == 0x7FC00000

    assert costs["copies with max_ranks"] == (1 if ranks > 1 else 0)
    assert costs["copies by default"] == 6
    assert "48 MiB" in costs["without room"]
    assert f"Pass max_ranks={ranks}" in costs["without room"]


@pytest.mark.slow
def test_the_back_end_and_horovod_keep_tensors_on_gpus(run_probe):
    outcome = run_probe("2", "adapters")
    assert "8 results have the CPU's bits" in outcome.out
    assert "through the host" not in outcome.err


@pytest.mark.slow
def test_with_a_driver_that_only_pytorch_can_use_data_goes_through_the_host(run_probe):
    outcome = run_probe("2", "unasked", "MOCK_CUDA_VERSION=12010")
    assert "have the CPU's bits" in outcome.out
    assert outcome.err.count("through the host") == 1
    assert "the driver is for CUDA 12.1" in outcome.err


def import_after_init():
    import ctypes

    import distinit

    dist = distinit.init(seed=1)
    import torch

    count = ctypes.byref(ctypes.c_int())
    before = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count)
    torch.cuda.is_available()
    return len(dist.gpus), before, ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count)


@pytest.mark.slow
def test_importing_pytorch_does_not_start_the_driver(job, mocks):
    not_initialized, started = 3, 0
    assert job(1, import_after_init, variables=mocks).results == [[1, not_initialized, started]]
