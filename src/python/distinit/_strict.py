"""Applies the option `strict` to a result that would be wrong, or would depend on the layout."""

from distinit import _core, _log
from distinit._core import Group
from distinit._errors import printable


def refuse(group: Group, message: str, *, topic: str = "", on_all_ranks: bool = False) -> None:
    """Raises an error. With `strict=off` it warns instead, once for each topic or message.

    It does not communicate. Pass `on_all_ranks` if every rank of `group` has found the problem and
    makes this call, so that only one of them prints it.
    """
    with _log.warnings_deferred():
        _core.refuse_if_strict(group, printable(topic or message), printable(message), on_all_ranks)
