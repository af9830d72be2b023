"""Check that the C++ keeps to its layers: check-layers.py [ROOT].

A file includes headers only from its own layer and earlier ones, and only the transport calls MPI
or maps shared memory.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LIBRARY = (
    "portable support options facts plan bootstrap transport collective reduce device cuda random"
    " audit gradients step watch runtime trace launch report"
)
LEVELS = {layer: level for level, layer in enumerate(LIBRARY.split(" "))}
# The programs share the last level, so that none includes another.
LEVELS |= dict.fromkeys(("cli", "trainer", "bench", "python"), len(LEVELS))
# The last two run plain MPI, as the peer to compare with.
MAY_COMMUNICATE = ("src/transport/", "src/bench/", "src/trainer/plain_sum.cpp")
SUFFIXES = (".c", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc")

TOKEN = re.compile(
    r"""
      ^[ \t]*\#[ \t]*include[ \t]*(?P<include>"[^"\n]+"|<[^>\n]+>)
    | //(?:\\\n|[^\n])* | /\*.*?\*/
    | (?:u8|[uUL])?R"(?P<fence>[^(\s]*)\(.*?\)(?P=fence)"
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    | \d[\w']*                                      # In a number, ' starts no literal.
    | (?P<call>P?MPI_[A-Z][a-z_]\w*)(?=\s*\()
    | (?P<memory>memfd_create|shm_open|MAP_SHARED(?:_VALIDATE)?)\b
    | \w+
    """,
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
# A type too can stand before a parenthesis, as in std::function<MPI_Comm()>.
MPI_TYPE = re.compile(
    "MPI_(Aint|Comm|Count|Datatype|Errhandler|File|Fint|Group|Info|Message|Offset|Op|Request"
    "|Status|Win)"
)


def layer_of(path: Path) -> str | None:
    return path.parts[1] if path.is_relative_to("src") and len(path.parts) > 2 else None


def included_layer(root: Path, file: Path, include: str) -> str | None:
    """Looks where the compiler does: beside the file if the name is in quotes, then in src/."""
    for folder in [file.parent, Path("src")] if include[0] == '"' else [Path("src")]:
        path = Path(os.path.normpath(folder / include[1:-1]))
        if (root / path).is_file():
            return layer_of(path)
    return None


def problem_with(token: re.Match[str], root: Path, file: Path) -> str | None:
    own = layer_of(file)
    if token["include"]:
        other = included_layer(root, file, token["include"])
        if other is None or other == own:
            return None
        if own is None:
            return f"a public header may not include {token['include']}, which is under src/"
        if other in LEVELS and LEVELS[other] >= LEVELS[own]:
            return f"{own} may not include {token['include']}, as {other} is not an earlier layer"
    elif not file.as_posix().startswith(MAY_COMMUNICATE):
        if token["call"] and not MPI_TYPE.fullmatch(token["call"]):
            return f"only src/transport may call MPI, and this calls {token['call']}"
        if token["memory"]:
            return f"only src/transport may map shared memory, and this uses {token['memory']}"
    return None


def problems_in(root: Path, file: Path) -> Iterator[str]:
    if file.is_relative_to("src") and layer_of(file) not in LEVELS:
        yield f"{file}:1: this file is in no layer; move it, or add its folder to check-layers.py"
        return
    text = (root / file).read_text(encoding="utf-8")
    for token in TOKEN.finditer(text):
        if problem := problem_with(token, root, file):
            line = text.count("\n", 0, token.start()) + 1
            yield f"{file}:{line}: {problem}"


def main(root: Path) -> int:
    paths = sorted([*root.glob("include/**/*"), *root.glob("src/**/*")])
    files = [path.relative_to(root) for path in paths if path.suffix in SUFFIXES]
    problems = [problem for file in files for problem in problems_in(root, file)]
    if not files:
        problems.append(f"{root} has no C++ under include/ or src/")
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]))
