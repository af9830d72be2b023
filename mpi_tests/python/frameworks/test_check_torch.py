"""`check --torch`, on a few scripts. Each run imports PyTorch, so the matrix is under long/."""

import sys
from xml.etree import ElementTree

import pytest
from planted import MISTAKES


def test_a_bug_in_a_worker_is_led_to_its_line_in_every_report(check):
    flags = ["--junit=out.xml", "--html=out.html", "--keep=kept"]
    report = check.find("numpy generator in a worker", 1, *flags)
    place = f"train.py:{check.marked('here')[0]}"
    assert place in ElementTree.parse(check.folder / "out.xml").find(".//failure").get("message")
    assert (
        f'<mark data-line="{check.marked("here")[0]}">' in (check.folder / "out.html").read_text()
    )

    # The kept traces tell the same story. As controls, a run equals itself, and the origin is not
    # claimed for a pair of runs that it does not explain.
    check.diff_like(report, "1-layout-1", "2-layout-1")
    assert check.diff("2-layout-1", "2-layout-1")["verdict"] == "identical"
    other = check.diff("origin-1a", "2-layout-1", status=1)
    assert other["first_difference"] == report["first_difference"] and other["origin"] is None


@pytest.mark.slow
def test_a_wrong_scale_is_named_and_steps_ends_the_runs(check):
    flags = ["--layouts=1,2", "--tolerance=1e-4", "--steps=2", "--keep=kept"]
    report = check(*flags, changes=MISTAKES["loss_scale"], status=1)
    assert [run["verdict"] for run in report["runs"]] == [*["identical"] * 2, "depends_on_layout"]
    assert [run["steps"]["count"] for run in report["runs"]] == [2] * 3
    assert "0.5 times as large" in report["causes"][0]["text"]
    assert not (check.folder / "model.pt").exists()
    check.diff_like(report, "1-layout-1", "3-layout-2", "--tolerance=1e-4")


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("raise SystemExit(3)", [], "exited with status 3"),
        ("print()", [], "never imported PyTorch"),
        ("import torch", [], "never stepped an optimizer"),
        ("import torch", ["-I"], "could not be traced"),
    ],
)
@pytest.mark.slow
def test_a_script_that_shows_nothing_is_never_identical(check, source, flags, cause):
    source = source if not flags else "print()"
    report = check(source=source, program=[sys.executable, *flags, "train.py"], status=2)
    assert report["verdict"] == "failed_to_run" and cause in report["summary"]


def test_the_users_sitecustomize_runs_and_nothing_is_pinned(check):
    (check.folder / "own").mkdir()
    (check.folder / "own/sitecustomize.py").write_text("NAME = 'own'")
    source = "import sitecustomize, sys\nprint(sitecustomize.NAME, sys.flags.hash_randomization)"
    report = check(source=source, status=2, variables={"PYTHONPATH": check.folder / "own"})
    assert report["runs"][0]["log_tail"].endswith("own 1")


@pytest.mark.parametrize(
    "flags",
    [
        ["--steps=2"],
        ["--tolerance=1e-4"],
        ["--torch", "--steps=0"],
        *(["--torch", f"--tolerance={value}"] for value in ("nan", "-1", "1", "1e-4x", "")),
    ],
)
def test_bad_flags_are_refused(run, build, flags):
    outcome = run([build / "bin/distinit", "check", *flags, "--", "true"], status=2)
    assert flags[-1].partition("=")[0] in outcome.err


OWN_WEIGHTS = """\
import os, pathlib, torch
runs = pathlib.Path("runs" + os.environ["RANK"])
with runs.open("a") as file:
    file.write("x")
weight = torch.ones(3, requires_grad=True)
factor = len(runs.read_text()) if os.environ["RANK"] == "1" else 1
(weight * factor).sum().backward()
torch.optim.SGD([weight]).step()
"""


@pytest.mark.slow
def test_the_tolerance_covers_every_rank(check):
    report = check("--layouts=2", "--tolerance=1e-4", source=OWN_WEIGHTS, status=1)
    assert report["first_difference"]["rank"] == 1
