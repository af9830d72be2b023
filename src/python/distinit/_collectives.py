"""The collectives that are not sums. `name` tells one call from another, in checks and messages."""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from distinit import _arrays, _core
from distinit._arrays import Array
from distinit._core import Context, ErrorKind
from distinit._errors import Error, printable

_Value = TypeVar("_Value")
_OF_ARGUMENTS = (TypeError, ValueError, OverflowError, AttributeError, pickle.PickleError)


@contextlib.contextmanager
def errors_shared(dist: Context) -> Iterator[None]:
    """Around a collective and what leads up to it. The other ranks raise this rank's error too.

    Else they would pair their call with this rank's next.
    """
    try:
        yield
    except Exception as error:
        if not isinstance(error, Error):
            text = "".join(traceback.format_exception_only(error)).rstrip()
            # Any other may be a signal handler's, which the program catches by its type.
            with contextlib.suppress(*([] if isinstance(error, _OF_ARGUMENTS) else [Error])):
                _core.tell_of_failure(dist, printable(text), ErrorKind.input)
        elif error._speaks is None and not error._is_refusal:
            _core.tell_of_failure(dist, printable(str(error)), error.kind)
        raise


def barrier(dist: Context, *, name: str = "") -> None:
    """Collective. Returns once every rank has called it."""
    with errors_shared(dist):
        _core.barrier(dist, name)


def broadcast(dist: Context, values: Array, root: int = 0, *, name: str = "") -> None:
    """Collective. Copies `root`'s values over every other rank's, which must be as many."""
    # The copy back comes after the collective, when nobody waits for this rank any more.
    with contextlib.ExitStack() as copy_back, errors_shared(dist):
        host = copy_back.enter_context(_arrays.writable_on_host(values))
        _core.broadcast(dist, host, root, name)


def broadcast_object(dist: Context, value: _Value, root: int = 0, *, name: str = "") -> _Value:
    """Collective. Returns `root`'s value, which travels as a pickle."""
    with errors_shared(dist):
        own = pickle.dumps(value) if dist.rank == root else b""
        sent = _core.broadcast_bytes(dist, own, root, name)
    return value if dist.rank == root else pickle.loads(sent)


def on_every_rank(dist: Context, work: Callable[[], object], *, name: str = "") -> None:
    """Collective. Runs `work`, which makes no collective call. If it raises anywhere, all do."""
    _core.refuse_in_child(name or "on_every_rank")
    try:
        work()
    except Error as error:
        # `work` made a collective call after all. The others have raised this too, and are gone.
        if error._speaks is not None:
            raise
        _core.share_failure(dist, printable(str(error)) or "an error", error.kind, name)
    except Exception as error:
        text = "".join(traceback.format_exception(error)).rstrip()
        _core.share_failure(dist, printable(text), ErrorKind.system, name)
    else:
        _core.share_failure(dist, "", ErrorKind.system, name)


def on_rank_zero(dist: Context, work: Callable[[], object], *, name: str = "") -> None:
    """Collective. Runs `work` on rank 0 while the others wait. If it raises, all do."""
    on_every_rank(dist, work if dist.rank == 0 else lambda: None, name=name or "on_rank_zero")
