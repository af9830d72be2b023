"""Runs Python code that must follow an operation, also while the program computes.

Horovod's rounds of negotiation and the futures of the `torch.distributed` back end need this.

A continuation is a generator that raises nothing. Whenever it cannot go on, it yields the `Work`
that it needs, or the `time.monotonic()` at which it wants to run again. It may be resumed earlier,
so it checks its condition in a loop.

The library advances the operations and keeps their deadlines. Its completion callback wakes a
thread, which resumes all continuations. That thread sleeps outside the library's calls, so the rank
can end at any time. If MPI allows no threads, continuations run only in `resume` and `wait_until`.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from distinit import _core
from distinit._errors import Error
from distinit._work import Work

Continuation = Iterator[Work[Any] | float]

_LONGEST_SLEEP_SECONDS = 3600.0

_continuations: list[Continuation] = []
_resuming = threading.Lock()
_thread_state = threading.local()
# The call that starts the thread takes this lock, and never releases it.
_has_thread = threading.Lock()


def start(continuation: Continuation) -> None:
    _continuations.append(continuation)
    if _core.allows_concurrent_calls() and _has_thread.acquire(blocking=False):
        for_ever = (lambda: False, None)
        threading.Thread(target=wait_until, args=for_ever, name="distinit", daemon=True).start()
    _core.wake()


def can_run_in_background() -> bool:
    """Whether continuations would run while the calling thread blocks. Inside one, none can."""
    return not getattr(_thread_state, "is_resuming", False) and _core.allows_concurrent_calls()


def resume(*, blocking: bool) -> float:
    """Resumes each continuation once, and returns the seconds until one wants to run again.

    Unless `blocking`, it does nothing while another thread is resuming them.
    """
    if not _resuming.acquire(blocking):
        return 0.0
    try:
        _thread_state.is_resuming = True
        next_time = time.monotonic() + _LONGEST_SLEEP_SECONDS
        for continuation in _continuations.copy():
            awaited = next(continuation, None)
            if awaited is None:
                _continuations.remove(continuation)
            elif isinstance(awaited, Work):
                awaited._wake_when_done()
            else:
                next_time = min(next_time, awaited)
        return next_time - time.monotonic()
    finally:
        _thread_state.is_resuming = False
        _resuming.release()


def wait_until(is_done: Callable[[], object], group: _core.Group | None) -> None:
    """Runs continuations until `is_done`. Given a group, this thread advances operations too."""
    while not is_done():
        # The count is read first, so that no wake-up during `resume` is lost.
        seen = _core.wakeup_count()
        seconds = resume(blocking=True)
        if not is_done():
            # The continuations get the same error from their own operations.
            with contextlib.suppress(Error):
                _core.wait_for_wakeup(seen, seconds, group)
