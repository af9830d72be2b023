"""The API reference is what scripts/api-reference.py makes of the source as it is now."""

import shutil
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
SCRIPT = "scripts/api-reference.py"
PYTHON = CHECKOUT / "build/tools/bin/python"


def test_the_pages_are_up_to_date(run):
    run([PYTHON, CHECKOUT / SCRIPT, "--check"])


def test_a_changed_comment_makes_its_page_stale(run, tmp_path):
    for folder in ["include", "src/python/distinit", "docs", "scripts"]:
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    for name in [".clang-format", "pyproject.toml"]:
        shutil.copy(CHECKOUT / name, tmp_path)
    for name in ["include/distinit/sum.hpp", "src/python/distinit/_sums.py"]:
        source = tmp_path / name
        source.write_text(source.read_text().replace("Collective.", "Reworded."))

    report = run([PYTHON, tmp_path / SCRIPT, "--check"], status=1).out
    assert "+Reworded." in report
    assert "docs/api-cpp.md is stale" in report
    assert "docs/api-python.md is stale" in report
