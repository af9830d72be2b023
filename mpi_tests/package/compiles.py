"""Compile src/ with other tools than the build's: compiles.py BUILD_FOLDER fmt|gcc|aarch64.

No code is generated, so only the other compiler or headers are needed. They are looked for unless
OTHER_FMT (a folder that holds fmt/), OTHER_GCC or OTHER_AARCH64 (a compiler) names them.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
X86_FLAGS = ("-mavx2", "-mavx512f")
# The distribution's headers that are the same for every compiler and processor.
LIBRARY_HEADERS = ("CLI", "fmt", "hwloc", "hwloc.h", "nlohmann", "utf8proc.h", "xxhash.h", "xxh3.h")


def skip(reason: str) -> NoReturn:
    print(f"skipped: {reason}")
    sys.exit(77)


def newer_fmt() -> Path:
    if folder := os.environ.get("OTHER_FMT"):
        return Path(folder) / "fmt"
    # PyTorch's wheel carries the headers of a recent fmt.
    for folder in ROOT.glob("build/python/lib/*/site-packages/torch/include/fmt"):
        return folder
    skip("no newer fmt; run scripts/install-deps python, or set OTHER_FMT")


def other_compiler(variable: str, names: list[str]) -> str:
    for name in filter(None, [os.environ.get(variable), *map(shutil.which, names)]):
        return name
    skip(f"{names[-1]} is not installed; install it, or set {variable}")


def link_library_headers(folder: Path) -> None:
    """Another toolchain must see these, but not the C library's headers beside them."""
    for name in LIBRARY_HEADERS:
        for source in [
            *Path("/usr/include").glob(name),
            *Path("/usr/include").glob(f"*-gnu/{name}"),
        ]:
            files = [source] if source.is_file() else filter(Path.is_file, source.rglob("*"))
            for file in files:
                link = folder / file.relative_to(source.parent)
                link.parent.mkdir(parents=True, exist_ok=True)
                if not link.exists():
                    link.symlink_to(file)


def main(build: Path, variant: str, headers: Path) -> int:
    compiler = None
    if variant == "fmt" or "OTHER_FMT" in os.environ:
        shutil.copytree(newer_fmt(), headers / "fmt")
    if variant == "gcc":
        compiler = other_compiler("OTHER_GCC", ["g++-16", "g++-15"])
    elif variant == "aarch64":
        compiler = other_compiler("OTHER_AARCH64", ["aarch64-linux-gnu-g++"])
    link_library_headers(headers)

    commands = build / "compile_commands.json"
    if not commands.exists():
        skip("the build has no compile_commands.json; use the preset dev")
    results = []
    for entry in json.loads(commands.read_text()):
        own_compiler, *words = shlex.split(entry["command"])
        output = words[words.index("-o") + 1]
        # CUDA's, Python's and LibTorch's headers are tied to the build's own toolchain.
        is_tied = compiler and any(part in output for part in ("/cuda/", "/python/"))
        is_ours = output.startswith("src/") and output.endswith((".cpp.o", ".cxx.o"))
        if not is_ours or is_tied or "train_model" in output or "nanobind" in output:
            continue
        # CMake builds these kernels only for x86-64.
        if variant == "aarch64" and output.startswith("src/portable/"):
            continue
        flags = words[: words.index("-o")]
        if variant == "aarch64":
            flags = [flag for flag in flags if flag not in X86_FLAGS]
        command = [compiler or own_compiler, "-isystem", headers, *flags, "-fsyntax-only"]
        results.append(subprocess.run([*command, entry["file"]], cwd=build, check=False).returncode)
    print(f"{results.count(0)} of {len(results)} files compile")
    return 0 if results and not any(results) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2], Path(scratch)))
