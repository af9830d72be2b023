"""Finds the user's line, to which a warning or a sum belongs."""

import os
import sys
import traceback
from types import FrameType

_NOT_USERS = ("distinit", "contextlib", "importlib")
_MOST_SITES = 3


def _outside_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(2), 1
    while frame.f_back and _package_of(frame) in _NOT_USERS:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def stack_level() -> int:
    """For `warnings.warn` in the function that calls this."""
    return _outside_frame()[1]


def site() -> str:
    """Such as "train.py:12"; without the folder, which may differ between hosts."""
    return _site_of(_outside_frame()[0])


def sites() -> str:
    """The same for the whole stack, which also tells the callers of one helper apart."""
    return " from ".join(_site_of(frame) for frame, _ in traceback.walk_stack(_outside_frame()[0]))


def sites_outside_pytorch() -> str:
    """The innermost few, since a collective is often reached through a library's helpers."""
    found: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(found) < _MOST_SITES:
        if _package_of(frame) not in (*_NOT_USERS, "torch"):
            found.append(_site_of(frame))
        frame = frame.f_back
    return " from ".join(found)


def _package_of(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name.partition(".")[0]


def _site_of(frame: FrameType) -> str:
    return ascii(f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}")[1:-1]
