"""The manual's examples run as they stand there.

A block after "Save this as `NAME`:" becomes that file. Then the page's `sh` blocks are run.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"
PAGES = sorted(page.name for page in DOCS.glob("*.md") if "```sh\n" in page.read_text())
# They begin with two commands that must end with the same weights.
PAGES_THAT_TRAIN_TWICE = {
    f"{name}.md"
    for name in ["same-bits", "own-loop", "hugging-face", "lightning", "sharding", "failures"]
}


@pytest.fixture
def follow(run, build, own_network, tmp_path):
    """`follow(page)` saves the page's files, and returns the output of each of its commands."""
    shutil.copytree(DOCS / "examples", tmp_path / "docs/examples")
    path = f"{build}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"

    def output_of(command):
        variables = {"PATH": path} | (own_network if "2+1" in command else {})
        # What doctor finds depends on the machine.
        script = f"{command} || [ $? = 1 ]" if command.endswith("doctor") else command
        return run(["bash", "-c", script], cwd=tmp_path, variables=variables).out

    def follow_page(page):
        text = (DOCS / page).read_text()
        for name, source in re.findall(r"(?s)Save this as `(\S+)`:\s+```\w+\n(.*?)```", text):
            (tmp_path / name).write_text(source)
        blocks = re.findall(r"(?s)```sh\n(.*?)```", text)
        return [[output_of(command) for command in block.splitlines()] for block in blocks]

    return follow_page


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_run(follow, page):
    first_block, *_ = follow(page)
    if page in PAGES_THAT_TRAIN_TWICE:
        first, second = (re.findall(r"weights ([0-9a-f]{32})", out) for out in first_block)
        assert first == second != []


def test_the_readmes_program_builds_and_runs_as_the_manual_says(run, build, tmp_path):
    [source] = re.findall(r"(?s)```cpp\n(.*?)```", (DOCS.parent / "README.md").read_text())
    (tmp_path / "train.cpp").write_text(source)
    run(["cmake", "--install", build, "--prefix", tmp_path / ".local"])
    [script] = re.findall(r"(?s)```bash\n(export .*?)```", (DOCS / "install.md").read_text())
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    out = run(["bash", "-ec", script], cwd=tmp_path, variables={"HOME": tmp_path} | as_root).out
    assert sorted(out.splitlines()) == ["rank 0 of 2", "rank 1 of 2"]
