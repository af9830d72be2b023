"""Run clang-tidy on all C++ of a build: tidy.py [--analyze] BUILD_FOLDER [SOURCE_FOLDER...].

Most of clang-tidy's time goes to library headers, and is spent again for each unit. So files are
checked in a few large units, each with the flags of all its files. A unit that passed is skipped
until something it includes changes. The slow, path-sensitive analyzer runs only with --analyze.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE_FOLDERS = ("src", "mpi_tests", "docs/examples")
GCC_ONLY_FLAGS = ("-Wno-restrict", "-Wno-maybe-uninitialized")
# Clang finds a deprecated call inside libstdc++ 12's stable_sort, and a renamed main() may lack its
# return. GCC still checks our code for both.
CLANG_FLAGS = ("-Wno-error", "-Wno-deprecated-declarations", "-Wno-return-type")
# clang-tidy walks gigabytes of syntax tree, which takes a fifth less time on huge pages.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
FLAGS_WITH_A_VALUE = ("-isystem", "-include")
# These change what the headers mean, so files that differ in them cannot share a unit.
SEPARATING_FLAGS = ("-m", "-include")
# The time for CLI11's header grows with the size of its unit, and Catch2's runner must come first.
# The mock driver declares CUDA's functions without cuda.h.
KEPT_APART = re.compile(
    r'^#include <CLI/|^#define CATCH_CONFIG|^#include "cuda_driver.hpp"', re.MULTILINE
)
KINDS_OF_FOLDERS = {
    "docs/examples": "programs",
    "src/bench": "programs",
    "src/cli": "programs",
    "src/launch": "programs",
    "src/report": "programs",
    "src/trace": "programs",
    "src/trainer": "programs",
    "src/python": "bindings",
    "mpi_tests/unit": "tests of the internals",
}
# Lets a unit hold many programs. With noexcept, the check that main() throws nothing still applies.
RENAMED_MAIN = """\
#undef main
#define main(...) main_{}(__VA_ARGS__) noexcept  // NOLINT(readability-identifier-naming)
"""

Flag = tuple[str, ...]


@dataclass(frozen=True)
class Unit:
    files: tuple[Path, ...]
    compiler: str
    flags: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    def text(self) -> str:
        return "".join(
            RENAMED_MAIN.format(number) + f'#include "{file}"  // NOLINT\n'
            for number, file in enumerate(self.files)
        )


def sources_in(file: Path) -> list[Path]:
    """The files that a source of CMake's unity build includes, or else the file itself."""
    if file.parent.name != "Unity":
        return [file]
    return [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]


def kind_of(file: Path) -> str:
    """Files of one kind include much the same headers."""
    if line := KEPT_APART.search(file.read_text()):
        return line.group()
    top, folder, *_ = file.relative_to(ROOT).parts
    usual = "tests" if file.stem.endswith("_test") else top
    return KINDS_OF_FOLDERS.get(f"{top}/{folder}", usual)


def config_of(file: Path) -> Path:
    return next(folder for folder in file.parents if (folder / ".clang-tidy").exists())


def flags_in(words: list[str]) -> list[Flag]:
    rest = iter(words[: words.index("-o")])
    return [
        (word, next(rest)) if word in FLAGS_WITH_A_VALUE else (word,)
        for word in rest
        if word not in GCC_ONLY_FLAGS
    ]


def unit_of(compiler: str, flags_by_file: dict[Path, list[Flag]]) -> Unit:
    flags = dict.fromkeys(chain.from_iterable(flags_by_file.values()))
    return Unit(tuple(sorted(flags_by_file)), compiler, tuple(chain.from_iterable(flags)))


def read_units(build: Path, folders: list[Path]) -> list[Unit]:
    groups: dict[tuple[str, str, Path, frozenset[Flag]], dict[Path, list[Flag]]] = defaultdict(dict)
    seen = set()
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        flags = flags_in(words)
        separating = frozenset(flag for flag in flags if flag[0].startswith(SEPARATING_FLAGS))
        for file in sources_in(Path(entry["file"])):
            is_wanted = any(file.is_relative_to(folder) for folder in folders)
            if file.suffix != ".cpp" or file in seen or not is_wanted:
                continue
            seen.add(file)
            groups[compiler, kind_of(file), config_of(file), separating][file] = flags
    return [unit_of(compiler, files) for (compiler, *_), files in groups.items()]


def check(unit: Unit, work: Path, options: list[str]) -> bool:
    # The unit's source lies below copies of the .clang-tidy files that govern its folder.
    folder = work / unit.folder.relative_to(ROOT)
    source = folder / unit.files[0].name
    source.write_text(unit.text())

    state = hashlib.sha256(repr((unit.flags, options)).encode())
    included = subprocess.run(
        [unit.compiler, *unit.flags, "-MM", source], capture_output=True, text=True, check=False
    )
    inputs = [Path(word) for word in shlex.split(included.stdout.replace("\\\n", " "))[1:]]
    configs = [parent / ".clang-tidy" for parent in source.parents]
    for file in [*inputs, *filter(Path.exists, configs)]:
        state.update(file.read_bytes())
    stamp = source.with_suffix(".passed")
    if inputs and stamp.exists() and stamp.read_text() == state.hexdigest():
        return True

    command = ["clang-tidy-22", "--quiet", *options, str(source), "--", *unit.flags, *CLANG_FLAGS]
    environment = {**HUGE_PAGES, **os.environ}
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    stamp.write_text(state.hexdigest())
    return True


def mirror_configs(folder: Path, work: Path) -> None:
    relative = folder.relative_to(ROOT)
    (work / relative).mkdir(parents=True, exist_ok=True)
    for place in [relative, *relative.parents]:
        config = ROOT / place / ".clang-tidy"
        if config.exists():
            (work / place / config.name).write_bytes(config.read_bytes())


def main(build: Path, folders: list[Path], *, analyzes: bool) -> int:
    options = [] if analyzes else ["--checks=-clang-analyzer-*"]
    units = read_units(build, folders or [ROOT / folder for folder in SOURCE_FOLDERS])
    work = build / "tidy"
    for unit in units:
        mirror_configs(unit.folder, work)
    units.sort(key=lambda unit: -len(unit.files))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda unit: check(unit, work, options), units))
    files = sum(len(unit.files) for unit in units)
    print(f"clang-tidy: {files} files in {len(units)} units, {passed.count(False)} with findings")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    paths = [Path(word).resolve() for word in sys.argv[1:] if word != "--analyze"]
    sys.exit(main(paths[0], paths[1:], analyzes="--analyze" in sys.argv))
