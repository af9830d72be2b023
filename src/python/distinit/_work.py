"""`Work`, the handle of an asynchronous operation, and `after`, which combines several."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, final

from distinit import _core
from distinit._errors import Error

_Result = TypeVar("_Result", covariant=True)


@final
class Work(Generic[_Result]):
    """The handle that an `_async` call returns. Do not touch the arrays until it has finished.

    It keeps the arrays alive. If you drop it, the operation goes on, and any error is logged.
    """

    _result: _Result

    def __init__(self, work: "_core.Work | _All", conclude: Callable[[], _Result]) -> None:
        """Not part of the public API. `conclude` runs once, after `work` has succeeded."""
        self._pending: tuple[_core.Work | _All, Callable[[], _Result]] | None = work, conclude
        self._lock = threading.RLock()
        # After `wait_on_stream`, the CUDA event at which the result is ready.
        self._ready: Any = None

    def test(self) -> bool:
        """Whether it has finished. Does not block, and raises as `wait` does."""
        if pending := self._pending:
            if not pending[0].test():
                return False
            self._conclude()
        return self._ready is None or bool(self._ready.query())

    def wait(self) -> _Result:
        """Returns the result, or the array that was written in place, once it has finished.

        Raises what the blocking call would have, each time.
        """
        if pending := self._pending:
            pending[0].wait()
            self._conclude()
        if self._ready is not None:
            self._ready.synchronize()
        return self._result

    def wait_on_stream(self) -> _Result:
        """Like `wait`, but for tensors on a GPU only PyTorch's current stream waits.

        The first such call also makes the stream wait on which the operation was started. The host
        waits only until all ranks have made the call. If the job fails and the GPU does not finish,
        the process ends, since an abort would let the streams go on with wrong values.
        """
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is None or not cuda.is_initialized():
            return self.wait()
        stream = cuda.current_stream()
        if self._ready is None:
            self._order_on_stream(stream.cuda_stream)
            self.wait()
            self._ready = stream.record_event()
        stream.wait_event(self._ready)
        return self._result

    def _order_on_stream(self, other_stream: int | None = None) -> None:
        """From now on, `test` and `wait` make the call's stream wait in place of the host."""
        if pending := self._pending:
            pending[0].order_on_stream(other_stream)

    def _wake_when_done(self) -> None:
        """Has the library wake the threads that run continuations, once this has finished."""
        match self._pending:
            case _core.Work() as work, _:
                _core.wake_when_done(work)
            case _All(works=[*_, last]), _:
                last._wake_when_done()
            case _:
                _core.wake()

    def _conclude(self) -> None:
        with self._lock:
            if self._pending:
                self._result = self._pending[1]()
                self._pending = None


def after(works: Sequence[Work[Any]], conclude: Callable[..., _Result]) -> Work[_Result]:
    """Finishes when all of `works` have, and gives their results to `conclude`.

    They must be in the order in which they finish, as a group's collectives are.
    """
    return Work(_All(works), lambda: conclude(*(work.wait() for work in works)))


class _All:
    """Several operations as one. It ignores their errors, which `after` raises at the end.

    So when the caller sees an error, no operation is still using its arrays.
    """

    def __init__(self, works: Sequence[Work[Any]]) -> None:
        self.works = works

    def order_on_stream(self, other_stream: int | None) -> None:
        for work in self.works:
            work._order_on_stream(other_stream)

    def test(self) -> bool:
        for work in self.works:
            with contextlib.suppress(Error):
                if not work.test():
                    return False
        return True

    def wait(self) -> None:
        for work in self.works:
            with contextlib.suppress(Error):
                work.wait()
