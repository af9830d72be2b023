"""Runs a test's inner function as the script of a job."""

import gc
import inspect
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

pytest.register_assert_rewrite("planted")

BUILD = Path(os.environ["BUILD"])
SKIPPED = 77

LOOPBACK = {"OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_oob_tcp_if_include": "lo"}
os.environ.update(LOOPBACK, OMPI_MCA_pml="ob1", OMPI_MCA_ess_singleton_isolated="1")
# TRL would report each new trainer to its makers.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
LEFT_OUT = ("DISTINIT_", "CUDA_VISIBLE", "PYTHONHASHSEED", "PYTHONUNBUFFERED", "OMP_NUM", "TF_")
# Taken before this process starts an MPI of its own.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(LEFT_OUT)}

# With Python's default threshold, garbage collection takes a third of a framework's import.
GC_THRESHOLD = 200_000
gc.set_threshold(GC_THRESHOLD)

SCRIPT = """\
{source}
import gc
gc.set_threshold({threshold})
result = {name}(*{arguments!r})
if {tries_cases}:
    for name, case in result.items():
        try:
            result[name] = case()
        except Exception as error:
            result[name] = f"{{type(error).__name__}}: {{error}}"
import json, os
rank = next(filter(None, map(os.getenv, ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"])), 0)
with open(f"{folder}/{{rank}}.json", "w") as file:
    json.dump(result, file)
"""


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    results: list


def run_command(command, *, status=0, variables=None, **options):
    """`status` is the one that is required; None is any failure."""
    # A shell would set PWD, by which distinit tells whether a script has changed folder.
    environment = ENVIRONMENT | {"PWD": options.get("cwd") or Path.cwd()} | (variables or {})
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    options = {"input": "", "timeout": 3000} | options
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout.strip())
    is_expected = done.returncode != 0 if status is None else done.returncode == status
    assert is_expected, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return Outcome(done.returncode, done.stdout, done.stderr, [])


def launch_command(layout, *command, **options):
    """A layout of None is no launcher."""
    launcher = [] if layout is None else [BUILD / "mpi_tests/bin/launch", str(layout)]
    # Simulated hosts have a network of their own.
    unset = dict.fromkeys(LOOPBACK if {"+", "@"} & set(str(layout)) else [])
    return run_command([*launcher, *command], variables=unset, **options)


def pytest_sessionfinish(session):
    """CTest lists a file as skipped if a case was, unless another failed."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.exitstatus == 0 and reporter.stats.get("skipped"):
        session.exitstatus = SKIPPED


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def run():
    return run_command


@pytest.fixture(scope="session")
def launch():
    return launch_command


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """`job(layout, function, *arguments)`; a layout of None is no launcher.

    The function sees nothing of its module. What it returns on each rank is in `results`.
    With `tries_cases` it returns a dictionary of functions, which are called in order. Each is
    replaced by its result, or by its exception as text.
    """

    def start(layout, function, *arguments, variables=None, flags=(), tries_cases=False, **options):
        folder = tmp_path_factory.mktemp("job")
        source = textwrap.dedent(inspect.getsource(function))
        fields = {"name": function.__name__, "arguments": arguments, "tries_cases": tries_cases}
        script = SCRIPT.format(source=source, folder=folder, threshold=GC_THRESHOLD, **fields)
        (folder / "script.py").write_text(script)
        if Path(inspect.getfile(function)).parent.name in ("frameworks", "long"):
            # Without a hash seed, distinit restarts Python, which imports the frameworks again.
            # A test that needs the restart passes None.
            variables = {"PYTHONHASHSEED": 0} | (variables or {})
        variables = {name: value for name, value in (variables or {}).items() if value is not None}
        settings = [f"{name}={value}" for name, value in variables.items()]
        command = ["env", *settings, sys.executable, *flags, "script.py"]
        outcome = launch_command(layout, *command, cwd=folder, **options)
        files = sorted(folder.glob("*.json"), key=lambda file: int(file.stem))
        outcome.results = [json.loads(file.read_text()) for file in files]
        return outcome

    return start


@pytest.fixture(scope="session")
def dist():
    """A job of one, in the test's own process."""
    import distinit

    return distinit.init(seed=42, gpus="none")


@pytest.fixture(scope="session")
def own_network():
    """The variables for a job on simulated hosts, which has a network of its own."""
    return dict.fromkeys(LOOPBACK)


@pytest.fixture(scope="session")
def on_mpich():
    """The variables that select the package's build for MPICH, which torchrun needs."""
    package = Path(__file__).parents[2] / "build/mpich/python"
    if not any(package.glob("distinit/_core.*.so")):
        pytest.skip(f"{package} is missing; scripts/test builds it")
    return {"PYTHONPATH": package}


@pytest.fixture
def four_gpus():
    """The variables that give each host four mock GPUs."""
    return {"LD_LIBRARY_PATH": BUILD / "mpi_tests/mocks/nvml"}


@pytest.fixture
def check(tmp_path):
    """`distinit check --torch` on a script of planted.py."""
    import planted

    return planted.Checker(run_command, BUILD, tmp_path)
