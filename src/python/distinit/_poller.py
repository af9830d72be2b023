"""Runs what must follow an operation in flight while the program computes.

A task is a generator that yields whenever it would have to wait, and raises nothing. Polling keeps
the thread out of the library's calls, so that the rank can end at any time.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator

from distinit import _core

Task = Iterator[None]

_SPINNING_TIME = 2e-4
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-3

_tasks: list[Task] = []
_has_tasks = threading.Condition()
_turn = threading.Lock()
_thread: threading.Thread | None = None


def start(task: Task) -> None:
    """Where MPI allows no thread, the task advances only in `poll` and `wait_until`."""
    global _thread
    with _has_tasks:
        _tasks.append(task)
        _has_tasks.notify()
        if _thread is None and _core.allows_concurrent_calls():
            _thread = threading.Thread(target=_run, name="distinit", daemon=True)
            _thread.start()


def is_unattended() -> bool:
    """Whether nothing would run a task while the calling thread blocks."""
    return threading.current_thread() is _thread or not _core.allows_concurrent_calls()


def poll() -> None:
    """Advances each task, unless another thread is doing so."""
    if not _turn.acquire(blocking=False):
        return
    try:
        for task in _tasks.copy():
            if next(task, task) is task:
                _tasks.remove(task)
    finally:
        _turn.release()


def wait_until(is_done: Callable[[], object]) -> None:
    began = time.monotonic()
    while not is_done():
        poll()
        waited = time.monotonic() - began
        if waited < _SPINNING_TIME:
            os.sched_yield()
        else:
            _pause(waited)


def _pause(waited: float) -> None:
    time.sleep(min(max(waited / 16, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def _run() -> None:
    while True:
        with _has_tasks:
            _has_tasks.wait_for(lambda: _tasks)
        began = time.monotonic()
        while _tasks:
            _pause(time.monotonic() - began)
            poll()
