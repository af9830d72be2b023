"""The wheel, which several tests install."""

import os
import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def wheel(run):
    if "WHEEL" in os.environ:
        return Path(os.environ["WHEEL"]).resolve()
    without_cuda = {} if shutil.which("nvcc") else {"CMAKE_ARGS": "-DDISTINIT_CUDA=OFF"}
    run([CHECKOUT / "scripts/wheel"], variables={"PYTHONPATH": None, **without_cuda})
    [made] = (CHECKOUT / "build/dist").glob("*.whl")
    return made


@pytest.fixture(scope="session")
def without_system_mpi():
    """The start of a command in whose mount namespace a device hides each file of MPI."""
    files = "/usr/lib*/libmpi*.so.* /usr/lib/*/libmpi*.so.* /usr/bin/mpiexec* /usr/bin/mpirun*"
    hide = f'for file in {files}; do mount --bind /dev/null "$file"; done 2>/dev/null'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{hide}; exec "$@"', "sh"]


@pytest.fixture(scope="session")
def distilgpt2():
    """The folder of the pretrained model, which simulated hosts could not download."""
    import huggingface_hub

    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    return huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
