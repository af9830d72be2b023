"""Writes and removes files and folders atomically, so that a kill leaves each complete or absent.

Everything is written in a scratch folder next to its destination, flushed to the disk, and then
renamed. The names of the scratch folders start with an underscore, so that neither a framework's
search for checkpoints nor its upload finds them.
"""

import contextlib
import errno
import itertools
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

# The prefixes of scratch folders that hold an unfinished write, and an old folder that is being
# replaced.
_PARTIAL, _REPLACED = "_distinit-partial-", "_distinit-replaced-"


@contextlib.contextmanager
def atomic_file(destination: Path) -> Iterator[Path]:
    """Yields the path to write. The file replaces `destination` if the block ends normally."""
    with _scratch_folder_of_only_writer(destination) as scratch:
        written = scratch / destination.name
        yield written
        _flush(written)
        written.replace(destination)
        _flush(destination.parent)


class StagedFolder:
    """A folder that is written at `path`, and renamed to `destination` by `commit`.

    A rename cannot replace a folder that has entries. So an old folder is first moved aside, and
    `finish_replacements` puts it back if the job is killed at that moment.
    """

    def __init__(self, scratch: Path, destination: Path) -> None:
        self.path = scratch / destination.name
        self.destination = destination
        # The names of the entries that a commit has put there, on this rank or on another.
        self.committed: set[str] = set()

    def commit(self, superseded: Iterable[str] = ()) -> None:
        """Renames the folder. An old folder's entries are kept if the new one lacks them.

        `superseded` has glob patterns for old entries that are dropped in any case.
        """
        for entry in [*self.path.rglob("*"), self.path]:
            if not entry.is_symlink():
                _flush(entry)
        self.committed = {entry.name for entry in self.path.iterdir()}
        parent, replaced = self.destination.parent, []
        # On a shared disk, another host may be committing the same folder.
        while not _try_to_rename(self.path, self.destination):
            replaced.append(Path(tempfile.mkdtemp(prefix=_REPLACED, dir=parent)))
            with contextlib.suppress(FileNotFoundError):
                self.destination.rename(replaced[-1] / self.destination.name)
        _flush(parent)
        for scratch in replaced:
            for pattern in superseded:
                for entry in list(scratch.glob(f"*/{pattern}")):
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            _finish_replacement(scratch)


@contextlib.contextmanager
def atomic_folder(destination: Path) -> Iterator[Path]:
    """As `atomic_file`, for a folder that no other process stages. It replaces a file too."""
    with _scratch_folder_of_only_writer(destination) as scratch:
        staged = StagedFolder(scratch, destination)
        yield staged.path
        if destination.is_symlink() or not destination.is_dir():
            destination.unlink(missing_ok=True)
        staged.commit()


@contextlib.contextmanager
def staged_folder(destination: Path) -> Iterator[StagedFolder]:
    """Yields a `StagedFolder`. Files that were not committed join `destination` at the end."""
    with _scratch_folder(destination.parent) as scratch:
        staged = StagedFolder(scratch, destination)
        yield staged
        if staged.path.is_dir():
            destination.mkdir(exist_ok=True)
            for entry in staged.path.iterdir():
                if entry.name not in staged.committed:
                    _move_into(destination, entry)
            shutil.rmtree(staged.path)
        # The writer may have put files beside the folder that it was given.
        for entry in scratch.iterdir():
            _move_into(destination.parent, entry)


def remove_atomically(folder: str | os.PathLike[str], *, ignore_errors: bool = False) -> None:
    """Like `shutil.rmtree`, but the folder is gone before the first of its files is."""
    path = Path(folder)
    ignored = (OSError,) if ignore_errors else ()
    with contextlib.suppress(*ignored), _scratch_folder(path.parent) as scratch:
        path.rename(scratch / path.name)


def set_aside(path: Path, reason: str) -> Path:
    """Renames a checkpoint to such as `damaged-NAME.1`, where no search finds it."""
    names = (path.with_name(f"{reason}-{path.name}.{number}") for number in itertools.count(1))
    renamed = path.rename(next(name for name in names if not os.path.lexists(name)))
    _flush(path.parent)
    return renamed


def is_scratch(path: Path) -> bool:
    """Whether the path leads into an unfinished write or replacement."""
    return any(part.startswith((_PARTIAL, _REPLACED)) for part in path.parts)


def numbered_folders(parent: Path, prefix: str) -> dict[Path, int]:
    """The folders whose names are `prefix` and a number, in the order of their numbers."""
    numbers = {
        folder: int(match[1])
        for folder in parent.glob(f"{prefix}*")
        if (match := re.fullmatch(f"{prefix}([0-9]+)", folder.name)) and folder.is_dir()
    }
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def finish_replacements(parent: Path) -> None:
    """Completes or undoes each replacement of a folder in `parent` that a kill has interrupted."""
    for scratch in parent.glob(f"{_REPLACED}*"):
        _finish_replacement(scratch)


def remove_partial_writes(parent: Path) -> None:
    """Removes what killed jobs have left in `parent`. No job may be writing there now."""
    for scratch in parent.glob(f"{_PARTIAL}*"):
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _scratch_folder(parent: Path, prefix: str = _PARTIAL) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory("", prefix, parent, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)


def _scratch_folder_of_only_writer(destination: Path) -> contextlib.AbstractContextManager[Path]:
    # Other jobs may be writing other files here, so only this destination's remains are removed.
    prefix = f"{_PARTIAL}{zlib.crc32(os.fsencode(destination.name)):08x}-"
    for remains in destination.parent.glob(f"{prefix}*"):
        shutil.rmtree(remains, ignore_errors=True)
    return _scratch_folder(destination.parent, prefix)


def _finish_replacement(scratch: Path) -> None:
    """Puts the old folder back, or if the new one has arrived, the entries that it lacks."""
    # Another host may be doing the same.
    with contextlib.suppress(FileNotFoundError):
        for old in scratch.iterdir():
            destination = scratch.parent / old.name
            if _try_to_rename(old, destination):
                continue
            for entry in old.iterdir():
                if not os.path.lexists(destination / entry.name):
                    entry.rename(destination / entry.name)
        remove_atomically(scratch)


def _move_into(folder: Path, entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        shutil.copytree(entry, folder / entry.name, dirs_exist_ok=True)
    else:
        entry.replace(folder / entry.name)


def _try_to_rename(folder: Path, destination: Path) -> bool:
    """Returns false if a folder with entries is in the way."""
    try:
        folder.rename(destination)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
