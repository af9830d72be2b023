"""Refuses a result that is known to be wrong, or to depend on the layout."""

from distinit import _core, _log
from distinit._core import Group
from distinit._errors import printable


def refuse(group: Group, message: str, *, topic: str = "") -> None:
    """Raises on this rank. With `strict=off` it warns instead, once for each topic or message."""
    with _log.warnings_deferred():
        _core.refuse_if_strict(group, printable(topic or message), printable(message), False)


def refuse_together(group: Group, message: str, *, topic: str = "") -> None:
    """The same for a problem that all ranks of `group` have found. It does not communicate."""
    with _log.warnings_deferred():
        _core.refuse_if_strict(group, printable(topic or message), printable(message), True)


def is_strict(group: Group) -> bool:
    return _core.context_of(group).options["strict"] == "on"
