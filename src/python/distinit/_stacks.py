"""Lets a warning about a stuck rank show its Python frames."""

import atexit
import faulthandler
import os
import signal

from distinit import _core


def offer_python_frames() -> None:
    """faulthandler needs no GIL. The library calls it from its own handler of this signal."""
    if signal.getsignal(signal.SIGURG) != signal.SIG_DFL:
        return
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    faulthandler.register(signal.SIGURG, writing, all_threads=False)
    _core.read_python_frames_from(reading)
    atexit.register(_core.read_python_frames_from, -1)
