"""docs/tutorial.md, followed word for word in an empty folder."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[3] / "docs/tutorial.md"
BLOCK = re.compile(r"(?:Save\sthis\sas\s`(\S+)`:\n\n)?```(\w*)\n(.*?)```", re.DOTALL)
# Losses and fingerprints differ between machines.
VALUE = re.compile(r"(?m)(?<=^last loss )[0-9.]+$|(?<=^model )[0-9a-f]{32}$")


@dataclass
class Command:
    line: str
    shown: str
    printed: str


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def shell(run, build, folder):
    path = [str(Path(sys.executable).parent), str(build / "bin"), os.environ["PATH"]]
    variables = {"PATH": os.pathsep.join(path)}

    def start(line, status):
        return run(["bash", "-c", line], status=status, variables=variables, cwd=folder).out

    return start


@pytest.fixture(scope="module")
def commands(shell, folder):
    done = []
    for name, language, text in BLOCK.findall(PAGE.read_text()):
        if name:
            (folder / name).write_text(text)
            continue
        assert language == "console", f"this is neither a file nor a command:\n{text}"
        for entry in re.split(r"(?m)^\$ ", text)[1:]:
            line, _, shown = entry.partition("\n")
            status = 1 if "does not repeat" in shown else 0
            done.append(Command(line, shown, shell(line, status)))
    return done


def printed_by(commands, start):
    return [command.printed for command in commands if command.line.startswith(start)]


def test_each_command_prints_what_the_page_shows(commands):
    for command in commands:
        assert VALUE.sub("", command.printed) == VALUE.sub("", command.shown), command.line


def test_the_first_script_does_not_repeat(commands):
    first, second = printed_by(commands, "python plain.py")
    assert first != second


def test_the_check_names_the_line_and_passes_once_it_is_fixed(commands, folder):
    before, after = printed_by(commands, "distinit check --torch")
    number = int(re.search(r"does not repeat .* at plain.py:(\d+)", before)[1])
    assert "default_rng" in (folder / "plain.py").read_text().splitlines()[number - 1]
    assert "identical: 2 runs" in after


def test_one_and_three_ranks_give_one_model(commands):
    [one] = printed_by(commands, "distinit run -n 1")
    [three] = printed_by(commands, "distinit run -n 3")
    assert VALUE.search(one)
    assert one == three
    assert "identical: 3 runs" in commands[-1].printed


def test_the_last_check_fails_with_a_generator_of_the_scripts_own(commands, shell, folder):
    source = (folder / "train.py").read_text().replace("np.random.normal", "rng.normal")
    source = source.replace("for epoch", "rng = np.random.default_rng(42)\nfor epoch")
    (folder / "with_rng.py").write_text(source)
    report = shell(commands[-1].line.replace("train.py", "with_rng.py"), status=1)
    assert re.search(r"layout 3 +depends on the layout +first at step 0, 'gradients/", report)
