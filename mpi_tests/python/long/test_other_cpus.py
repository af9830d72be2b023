"""Jobs on the real CPU, on an emulated Intel and an emulated AMD one, and on all three at once."""

import json
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="portable is for x86-64")

TRAIN = Path(__file__).parents[2] / "portable/train.py"
CPUS = ("native", "Haswell", "EPYC-Rome")


def on(cpu, *program):
    return [*([] if cpu == "native" else ["qemu-x86_64", "-cpu", f"{cpu},check=off"]), *program]


def mixed(cpus, *program):
    """The rest of a launcher's command, after its first `-n 1`."""
    return [word for cpu in cpus for word in (":", "-n", "1", *on(cpu, *program))][3:]


@pytest.fixture
def check_cpus(run, build):
    def check(cpus, *words, status=0):
        command = [build / "bin/distinit", "check", "--json", "--layouts", "1", "--cpus", cpus]
        outcome = run([*command, "--seed", "1", "--gpus", "none", *words], status=status)
        return json.loads(outcome.out) if outcome.out else outcome.err

    return check


@pytest.fixture
def trainer(build):
    if not (build / "bin/distinit-train").exists():
        pytest.skip("built without LibTorch")
    data = "/usr/share/common-licenses/GPL-3"
    return [build / "bin/distinit-train", "--data", data, "--steps", "2", "--leaves", "3"]


def test_a_transformer_and_a_resnet_have_one_fingerprint(launch):
    def fingerprints(cpus, portable):
        program = mixed(cpus, sys.executable, TRAIN, portable)
        lines = launch(1, *program).out.splitlines()
        assert len(lines) == 2 * len(cpus)
        return set(lines)

    expected = fingerprints(["native"], "on")
    assert len(expected) == 2
    for cpus in (["Haswell"], ["EPYC-Rome"], CPUS):
        assert fingerprints(cpus, "on") == expected, cpus
    assert not fingerprints(["native"], "off") & fingerprints(["Haswell"], "off")


def test_the_trainer_has_one_fingerprint(launch, check_cpus, trainer):
    report = check_cpus(",".join(CPUS), "--portable", "--", *trainer)
    assert [run["cpu"] for run in report["runs"]] == ["native", *CPUS]
    assert len({run["trace"]["settings"]["hardware.cpu_kind"] for run in report["runs"]}) > 1

    program = [*trainer, "--seed", "1", "--gpus", "none", "--portable"]
    together = launch(1, *mixed(CPUS, *program))
    assert "ranks differ" not in together.err
    weights = re.compile(r"weights \w{32}")
    assert weights.search(together.out)[0] == weights.search(launch(1, *program).out)[0]


def test_without_the_option_the_trainer_differs(check_cpus, trainer):
    if os.environ.get("OPENBLAS_CORETYPE"):
        pytest.skip("OPENBLAS_CORETYPE is set, so every CPU takes the same kernels anyway")
    assert check_cpus(",".join(CPUS), "--", *trainer, status=1)["verdict"] == "depends_on_cpu"


def test_check_and_diff_blame_the_cpu(run, build, check_cpus, tmp_path):
    program = build / "mpi_tests/bin/planted_fault", "cpu"
    report = check_cpus(",".join(CPUS), "--keep", tmp_path, "--", *program, status=1)
    assert report["verdict"] == "depends_on_cpu"
    assert "Set `portable`" in report["causes"][0]["text"]

    other = next(n for n, run in enumerate(report["runs"], 1) if run["verdict"] != "identical")
    traces = (tmp_path / f"{number}-layout-1" for number in (1, other))
    diff = json.loads(run([build / "bin/distinit", "diff", "--json", *traces], status=1).out)
    assert diff["causes"][0]["kind"] == "hardware"
    assert "cpu_kind is" in diff["causes"][0]["text"]


def test_start_up_names_the_ranks_whose_cpus_differ_or_fall_short(launch, build):
    program = build / "mpi_tests/bin/planted_fault", "silent"
    warning = launch(1, *mixed(["Haswell", "EPYC-Rome"], *program)).err
    assert "ranks differ in the kind of CPU" in warning
    assert "set the option portable" in warning
    assert re.search(rf"rank 0 \({re.escape(platform.node())}\).*Intel", warning)
    assert "ranks differ" not in launch(1, *mixed(["Haswell", "Broadwell"], *program)).err

    old = mixed(["Haswell", "IvyBridge"], *program)
    error = launch(1, "env", "DISTINIT_PORTABLE=1", *old, status=2).err
    assert re.search("rank 1 .*needs an x86-64 CPU with AVX2 and FMA, and this is Intel", error)


def test_check_refuses_an_unknown_cpu_and_notices_a_program_that_escapes(check_cpus, build):
    program = build / "mpi_tests/bin/planted_fault"
    for name in ("Hasswell", "pentium", ""):
        assert f"'{name}' cannot be emulated" in check_cpus(
            f"native,{name}", "--", program, status=2
        )
    assert "left the emulator" in check_cpus("haswell", "--", "env", program, status=2)["summary"]
    through_exec = [build / "bin/distinit", "exec", "--mpi-program", "--", program]
    assert check_cpus(" Native , haswell", "--", *through_exec)["runs"][2]["cpu"] == "Haswell"


def test_check_refuses_a_script_that_needs_env_before_any_run(check_cpus, tmp_path):
    script = tmp_path / "train"
    script.write_text(f'#!/usr/bin/env -S A=1 sh\ntouch "{tmp_path}/ran"\n')
    script.chmod(0o755)
    assert "name the interpreter" in check_cpus("Haswell", "--", script, status=2)
    assert not (tmp_path / "ran").exists()


def test_check_names_the_operator_of_an_unchanged_script(check_cpus, tmp_path):
    script = tmp_path / "train"
    script.write_text(
        f"#!/usr/bin/env {sys.executable}\nimport torch\ntorch.manual_seed(0)\n"
        "weights = torch.rand(5000, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weights], lr=1)\n"
        "weights.sqrt().sum().backward()\noptimizer.step()\n"
    )
    script.chmod(0o755)
    assert check_cpus("Haswell", "--torch", "--portable", "--", script)["verdict"] == "identical"
    report = check_cpus("Haswell", "--torch", "--", script, status=1)
    assert report["verdict"] == "depends_on_cpu"
    assert (report["origin"]["operator"], report["origin"]["line"]) == ("aten.sqrt", 6)


def test_a_library_that_cannot_honour_it_is_an_error_or_a_warning(job, build, tmp_path):
    def start(library, statement):
        import ctypes

        import distinit

        ctypes.CDLL(library)
        distinit.init(seed=1, gpus="none", portable=True)
        exec(statement)

    blis = shutil.copy(build / "mpi_tests/mocks/nvml/libnvidia-ml.so.1", tmp_path / "libblis.so")
    assert "libblis.so is BLIS" in job(1, start, str(blis), "", status=None).err
    step = "import torch; x = torch.ones(3, requires_grad=True); torch.optim.Adam([x]).step();"
    assert "does not cover" not in job(1, start, None, step).err
    compiled = step + "torch.compile(lambda x: x.sin() + 1)(x)"
    assert "does not cover torch.compile" in job(1, start, None, compiled, status=None).err
