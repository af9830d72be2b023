"""The part of `Group` that is written in Python."""

import operator

from distinit import _core
from distinit._core import Group
from distinit._errors import bad_input
from distinit._sharing import errors_shared

__all__ = ["Group"]


def split(self: Group, color: int | None, key: int = 0, *, name: str = "") -> Group | None:
    """Collective. Ranks with one `color` form a group, ordered by `key` and then by their rank.

    A rank that passes None joins none, and gets None. Messages call the group "name/color".
    """
    with errors_shared(self):
        color, key = None if color is None else operator.index(color), operator.index(key)
        if color is not None and not 0 <= color < 2**31:
            raise bad_input(
                f"split: the color cannot be {color}; use a number from 0 to 2^31-1, or None to"
                " join no group"
            )
        if not -(2**31) <= key < 2**31:
            raise bad_input(f"split: the key cannot be {key}; use a number from -2^31 to 2^31-1")
        return _core.split(self, color, key, name)


Group.split = split  # type: ignore[method-assign]
