"""The error for checkpoints that cannot be compared."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from distinit_tracer.files.formats import DAMAGE


class BadCheckpoint(Exception):
    """Its message is for the user, and the command exits with status 2."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what a reader raises into an error that names the file."""
    try:
        yield
    except DAMAGE as error:
        if isinstance(error, OSError) and error.strerror:
            raise BadCheckpoint(f"cannot read {str(path)!r}: {error.strerror}") from error
        raise BadCheckpoint(f"{str(path)!r} is damaged, or of another format: {error}") from error
