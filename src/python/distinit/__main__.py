"""The `distinit` command. The package carries the C++ command as a library, and calls it here."""

import ctypes
import os
import signal
import sys
from pathlib import Path

from distinit import _core, _frameworks, _mpi


def main() -> None:
    """Runs the command, which ends the process."""
    # Restore the signals that Python has changed, since the programs that the command starts would
    # inherit those settings.
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    library = ctypes.CDLL(str(Path(_core.__file__).parent / "lib/libdistinit_command.so"))
    words = [b"distinit", *map(os.fsencode, sys.argv[1:])]
    argv = (ctypes.c_char_p * (len(words) + 1))(*words, None)
    mpirun = _mpi.LOADED and os.fsencode(_mpi.LOADED.launcher() or "mpiexec")
    _frameworks.suggest_nccl()
    library.distinit_main(len(words), argv, os.fsencode(sys.executable), mpirun)


if __name__ == "__main__":
    main()
