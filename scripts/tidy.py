"""Run clang-tidy on all C++ of a build: tidy.py BUILD_FOLDER [SOURCE_FOLDER...].

Most of clang-tidy's time goes to library headers, so files that share their flags are checked as
one unit: those of one target under src/, and those of one folder of tests. A unit that passed is
skipped until something it includes changes.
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
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GCC_ONLY_FLAGS = ("-Wno-restrict", "-Wno-maybe-uninitialized")
# Clang finds a deprecated call inside libstdc++ 12's stable_sort. GCC still checks our own.
CLANG_FLAGS = ("-Wno-error", "-Wno-deprecated-declarations")
STANDS_ALONE = re.compile(r'^int main\(|^extern "C"|^#define CATCH_CONFIG', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    files: tuple[Path, ...]
    compiler: str
    flags: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return self.files[0].parent


def sources_in(file: Path) -> list[Path]:
    """The files that a source of CMake's unity build includes, or else the file itself."""
    if file.parent.name != "Unity":
        return [file]
    return [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]


def group_of(file: Path) -> Path:
    """Under src/ the flags tell the targets apart. Tests are programs with names of their own."""
    return ROOT / "src" if file.is_relative_to(ROOT / "src") else file.parent


def read_units(build: Path) -> list[Unit]:
    groups: dict[tuple[Path, str, tuple[str, ...]], list[Path]] = defaultdict(list)
    seen = set()
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        flags = tuple(word for word in words[: words.index("-o")] if word not in GCC_ONLY_FLAGS)
        for file in sources_in(Path(entry["file"])):
            is_ours = any(file.is_relative_to(ROOT / folder) for folder in ("src", "mpi_tests"))
            if file.suffix != ".cpp" or file in seen or not is_ours:
                continue
            seen.add(file)
            place = file if STANDS_ALONE.search(file.read_text()) else group_of(file)
            groups[place, compiler, flags].append(file)
    return [Unit(tuple(sorted(files)), *key[1:]) for key, files in groups.items()]


def check(unit: Unit, work: Path) -> bool:
    # The unit's source lies below copies of the .clang-tidy files that govern its folder.
    folder = work / unit.folder.relative_to(ROOT)
    source = folder / unit.files[0].name
    source.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in unit.files))

    state = hashlib.sha256(repr(unit.flags).encode())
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

    command = ["clang-tidy-19", "--quiet", str(source), "--", *unit.flags, *CLANG_FLAGS]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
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


def main(build: Path, folders: list[Path]) -> int:
    units = [
        unit
        for unit in read_units(build)
        if not folders
        or any(file.is_relative_to(folder) for file in unit.files for folder in folders)
    ]
    work = build / "tidy"
    for unit in units:
        mirror_configs(unit.folder, work)
    units.sort(key=lambda unit: -len(unit.files))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda unit: check(unit, work), units))
    files = sum(len(unit.files) for unit in units)
    print(f"clang-tidy: {files} files in {len(units)} units, {passed.count(False)} with findings")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    build_folder, *source_folders = (Path(word).resolve() for word in sys.argv[1:])
    sys.exit(main(build_folder, source_folders))
