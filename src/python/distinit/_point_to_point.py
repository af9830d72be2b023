"""Messages between two ranks of a group.

Sends and receives match in order. A bad argument raises on the calling rank only.
"""

import operator

from distinit import _arrays, _core
from distinit._arrays import Array
from distinit._core import Group, Mode
from distinit._errors import bad_input
from distinit._sharing import require_group
from distinit._work import Work


def send(group: Group, array: Array, peer: int, *, name: str = "") -> None:
    """Returns once `peer` has received. Two ranks that send to each other use `send_async`."""
    _send(group, array, peer, name, Mode.blocking).wait()


def send_async(group: Group, array: Array, peer: int, *, name: str = "") -> Work[None]:
    """Starts `send`."""
    return _send(group, array, peer, name, Mode.asynchronous)


def receive(group: Group, array: Array, peer: int, *, name: str = "") -> Array:
    """Fills and returns `array`. If the send has another type, shape or name, both ranks raise."""
    return _receive(group, array, peer, name, Mode.blocking).wait()


def receive_async(group: Group, array: Array, peer: int, *, name: str = "") -> Work[Array]:
    """Starts `receive`."""
    return _receive(group, array, peer, name, Mode.asynchronous)


def _send(group: Group, array: Array, peer: int, name: str, mode: Mode) -> Work[None]:
    peer = _checked_peer(group, peer)
    values, stream = _arrays.to_send(group, array)
    return Work(_core.send(group, values, stream, peer, name, mode), lambda: None)


def _receive(group: Group, array: Array, peer: int, name: str, mode: Mode) -> Work[Array]:
    peer = _checked_peer(group, peer)
    values, stream, copy_back = _arrays.to_overwrite(group, array)
    return Work(_core.receive(group, values, stream, peer, name, mode), copy_back)


def _checked_peer(group: Group, peer: int) -> int:
    require_group(group)
    try:
        return operator.index(peer)
    except TypeError:
        raise bad_input(
            f"the peer cannot be this {type(peer).__name__}; pass a rank of the group, after the"
            " array"
        ) from None
