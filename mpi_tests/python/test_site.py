"""The manual's site builds without a broken link, and has the API reference of today's source."""

import json
import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def test_the_search_finds_the_pages_and_the_api(run, tmp_path):
    run([CHECKOUT / "scripts/site", tmp_path])
    index = json.loads((tmp_path / "search.json").read_text())
    places = {entry["location"] for entry in index["items"]}
    assert "docs/failures.html#spot-checks" in places
    assert "docs/api-cpp.html#dist_init" in places
    assert "docs/api-python.html#distinittorchcheckpoints" in places


@pytest.mark.slow
def test_a_broken_link_is_an_error(run, tmp_path):
    for folder in ["include", "src/python/distinit", "docs", "scripts"]:
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    for name in [".clang-format", "pyproject.toml", "mkdocs.yml", "CHANGELOG.md", "README.md"]:
        shutil.copy(CHECKOUT / name, tmp_path)
    (tmp_path / "build").mkdir()
    (tmp_path / "build/tools").symlink_to(CHECKOUT / "build/tools")
    with (tmp_path / "README.md").open("a") as readme:
        readme.write("\n[A link](docs/stuck.md#no-such-heading)\n")
    assert "anchor does not exist" in run([tmp_path / "scripts/site"], status=1).err
