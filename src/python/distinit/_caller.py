"""Finds the line of the user's program from which distinit was called.

The line goes into warnings and reports, and is the default name of a sum, which all ranks compare.
It never affects a result.
"""

import itertools
import os
import sys
from collections.abc import Iterator
from types import FrameType

_OWN_PACKAGES = ("distinit", "contextlib", "importlib")
_MOST_SITES = 3


def stack_level() -> int:
    """The `stacklevel` that points a warning of the calling function at the user's line."""
    return next((depth for depth, _ in _frames_outside(_OWN_PACKAGES)), 1)


def site() -> str:
    """The user's line, such as "train.py:12". Its folder is left out, as hosts may differ in it."""
    for _, frame in _frames_outside(_OWN_PACKAGES):
        return _describe(frame)
    return "a thread without a line of the program"


def sites() -> str:
    """The user's line and all its callers, which tells two calls of one helper function apart."""
    return " from ".join(_describe(frame) for _, frame in _frames_outside(_OWN_PACKAGES))


def sites_outside_pytorch() -> str:
    """The innermost few lines outside PyTorch. The first is often in a library's helper."""
    frames = itertools.islice(_frames_outside((*_OWN_PACKAGES, "torch")), _MOST_SITES)
    return " from ".join(_describe(frame) for _, frame in frames)


def _frames_outside(packages: tuple[str, ...]) -> Iterator[tuple[int, FrameType]]:
    """Yields the depth and the frame of each caller outside `packages`, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    depth = 0
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in packages:
            yield depth, frame
        frame, depth = frame.f_back, depth + 1


def _describe(frame: FrameType) -> str:
    return ascii(f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}")[1:-1]
