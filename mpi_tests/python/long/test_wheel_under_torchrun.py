"""The examples under each launcher, from the wheel in a new environment with no other MPI."""

import json
import site
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import distinit

CHECKOUT = Path(__file__).parents[3]
EXAMPLES = CHECKOUT / "docs/examples"
TORCHRUN = "python -m torch.distributed.run --standalone"
ACCELERATE = "python -m accelerate.commands.accelerate_cli launch --multi_gpu --num_processes 3"


@pytest.fixture(scope="module")
def environment(run, wheel, tmp_path_factory):
    """It borrows the frameworks from the tests' own environment."""
    folder = tmp_path_factory.mktemp("environment")
    run([sys.executable, "-m", "venv", folder])
    run([folder / "bin/pip", "install", f"{wheel}[mpich]"], variables={"PYTHONPATH": None})
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


@pytest.fixture
def start(run, build, environment, without_system_mpi, tmp_path):
    """Runs a command on simulated hosts, so that torchrun's store stays off the real network."""

    def start_on(layout, *command):
        path = f"PATH={environment}/bin:/usr/bin:/usr/sbin"
        # The layout "1@pods" only provides a host, for a command that is a launcher itself.
        alone = [f"--unset={name}" for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MPIRUN")]
        words = ["env", *(alone if layout == "1@pods" else []), "-u", "PYTHONPATH", path]
        # The hosts have a user namespace. Ranks with one each could not share memory.
        words += [word for word in without_system_mpi if word != "--map-root-user"]
        words += map(str, command)
        return run([build / "mpi_tests/bin/launch", layout, *words], cwd=tmp_path)

    return start_on


def commands_for(*program):
    """Pairs of a layout and a command."""
    return [
        ("1@pods", "distinit", "run", "-n", 1, *program),
        ("1@pods", *TORCHRUN.split(), "--nproc-per-node", 3, "--no-python", *program),
        ("2+1@c10d", *program),
    ]


def test_the_trainer_example(start, distilgpt2, tmp_path):
    lines = filter(str.strip, (CHECKOUT / "docs/same-bits.md").read_text().splitlines())
    (tmp_path / "text").write_text("\n".join(list(lines)[:31]))
    script = [EXAMPLES / "with_trainer.py", "text", "--model", distilgpt2, "--output", "out"]

    def weights_from(*command, steps=2):
        start(*command, "--steps", steps)
        file = tmp_path / "out/model.safetensors"
        weights = distinit.fingerprint(safetensors.torch.load_file(file))
        file.unlink()
        return weights

    commands = [*commands_for("python", *script), ("1@pods", *ACCELERATE.split(), *script)]
    [weights] = {weights_from(*command) for command in commands}
    assert weights_from(*commands[0], steps=1) != weights


def test_the_lightning_example(start, tmp_path):
    def weights_from(*command, steps=3):
        start(*command, "--steps", steps)
        file = tmp_path / "resnet.ckpt"
        weights = distinit.fingerprint(torch.load(file)["state_dict"])
        file.unlink()
        return weights

    commands = commands_for("python", EXAMPLES / "with_lightning.py")
    [weights] = {weights_from(*command) for command in commands}
    assert weights_from(*commands[0], steps=2) != weights


def test_the_cpp_example(start, run):
    run(["cmake", "--build", CHECKOUT / "build/mpich", "--target", "example_plain"])
    commands = commands_for(CHECKOUT / "build/mpich/mpi_tests/bin/example_plain")
    [output] = {start(*command, "--seed", 1).out.partition("statuses")[0] for command in commands}
    assert not start(*commands[0], "--seed", 2).out.startswith(output)


def test_check_starts_its_runs_with_torchrun(start):
    launcher = f"{TORCHRUN} --nproc-per-node {{ranks}}"
    check = ["distinit", "check", "--json", "--layouts", "1,3", "--launcher", launcher, "--"]
    outcome = start("1@pods", *check, "python", EXAMPLES / "with_numpy.py")
    assert json.loads(outcome.out.partition("statuses")[0])["verdict"] == "identical"
