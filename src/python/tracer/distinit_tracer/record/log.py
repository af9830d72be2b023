"""The settings that `check` passes, and the files that a process writes for it."""

import functools
import json
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

# src/cli/check/tracer.cpp writes these. "window" is the step and batch whose operators to log.
SETTINGS: dict[str, Any] = json.loads(os.environ.get("_DISTINIT_TRACER", "{}"))
FOLDER = Path(SETTINGS.get("folder", ""))

# A file and a line number.
Site = tuple[str, int] | None

_BUFFERED_LINES = 1000
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Log:
    """A file of JSON lines for each process.

    It has a buffer of its own, because a forked child would write Python's buffer a second time.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._lines: list[str] = []
        os.register_at_fork(after_in_child=self._lines.clear)

    def add(self, line: object) -> None:
        self._lines.append(_encode(line))
        if len(self._lines) >= _BUFFERED_LINES:
            self.flush()

    def flush(self) -> None:
        with (FOLDER / f"{self._kind}-{process_name()}.jsonl").open("a") as file:
            file.writelines(line + "\n" for line in self._lines)
        self._lines.clear()


def process_name() -> str:
    return _name_of(os.getpid())


@functools.cache
def _name_of(_process: int) -> str:
    """A random name, because host names and process IDs repeat between containers."""
    return os.urandom(6).hex()


def write_file(name: str, content: bytes) -> None:
    """Writes atomically, since several processes may write the same file."""
    draft = FOLDER / f"{name}.{process_name()}"
    draft.write_bytes(content)
    draft.replace(FOLDER / name)


def users_site(within: str = "") -> Site:
    """The innermost line of the user's own code. The search stops at a function named `within`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != within:
        if is_users(frame.f_code.co_filename):
            return _absolute(frame.f_code.co_filename), frame.f_lineno
        frame = frame.f_back
    return None


def site_of(function: object) -> Site:
    code = getattr(function, "__code__", None)
    if isinstance(code, CodeType) and is_users(code.co_filename):
        return _absolute(code.co_filename), code.co_firstlineno
    return None


@functools.cache
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file in ("<string>", "<stdin>") and sys.argv[0] in ("-c", "-", "")
    libraries = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[2]) + os.sep)
    return not file.startswith(libraries) and "-packages" + os.sep not in file


@functools.cache
def _absolute(file: str) -> str:
    return file if file.startswith("<") else str(Path(file).absolute())
