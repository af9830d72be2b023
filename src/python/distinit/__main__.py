"""The `distinit` command, which the package carries as a program of its own."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from distinit import _core


def main() -> NoReturn:
    # Python ignores these two, and the programs that the command starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = Path(_core.__file__).parent / "bin" / "distinit"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
