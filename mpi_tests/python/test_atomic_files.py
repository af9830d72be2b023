"""A writer is killed before each of its file operations in turn."""

import itertools
import os
import signal
import sys

import pytest

from distinit import _atomic_files

OLD = {"weights": "old", "state": "old", "notes": "the user's"}
NEW = OLD | {"weights": "new", "state": "new"}


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def content_of(folder):
    return {file.name: file.read_text() for file in folder.iterdir()} if folder.exists() else None


def is_killed(work, folder, operation):
    """Runs `work` in a child, which dies just before that file operation if it gets so far."""
    if (child := os.fork()) == 0:
        counter = itertools.count()

        def count(event, _details):
            if (event == "open" or event.startswith("os.")) and next(counter) == operation:
                signal.raise_signal(signal.SIGKILL)

        try:
            sys.addaudithook(count)
            work(folder)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def replace_folder(folder):
    with _atomic_files.staged_folder(folder) as staged:
        fill(staged.path, {"weights": "new", "state": "new"})
        staged.commit()


def replace_file(folder):
    with _atomic_files.atomic_file(folder / "weights") as file, file.open("w") as stream:
        stream.write("ne")
        stream.flush()
        # A moment to be killed at.
        list(folder.iterdir())
        stream.write("w")


def outcomes_of(work, parent):
    outcomes = []
    for operation in itertools.count():
        fill(folder := parent / str(operation) / "checkpoint", OLD)
        was_killed = is_killed(work, folder, operation)
        _atomic_files.finish_replacements(folder.parent)
        _atomic_files.remove_partial_writes(folder.parent)
        _atomic_files.remove_partial_writes(folder)
        assert set(folder.parent.iterdir()) <= {folder}
        outcomes.append(content_of(folder))
        if not was_killed:
            return [outcome for outcome, _ in itertools.groupby(outcomes)]


@pytest.mark.parametrize(
    ("work", "result"),
    [
        (replace_folder, NEW),
        (replace_file, OLD | {"weights": "new"}),
        (_atomic_files.remove_atomically, None),
    ],
)
def test_a_kill_leaves_the_old_state_or_the_new_one(tmp_path, work, result):
    assert outcomes_of(work, tmp_path) == [OLD, result]


def test_a_kill_tears_what_is_written_in_place(tmp_path):
    assert OLD | {"weights": "new"} in outcomes_of(lambda folder: fill(folder, NEW), tmp_path)


def test_the_next_save_of_a_file_removes_what_a_killed_one_has_left(tmp_path):
    fill(tmp_path, OLD)
    operation = 0
    while len(list(tmp_path.iterdir())) == len(OLD):
        assert is_killed(replace_file, tmp_path, operation := operation + 1)
    replace_file(tmp_path)
    assert content_of(tmp_path) == OLD | {"weights": "new"}


def test_what_is_written_beside_a_staged_folder_or_without_a_commit_is_kept(tmp_path):
    fill(tmp_path / "checkpoint", {"rank 1": "an older run's", "weights": "rank 0's"})
    with _atomic_files.staged_folder(tmp_path / "checkpoint") as staged:
        fill(staged.path, {"rank 1": "state", "weights": "rank 1's"})
        staged.committed = {"weights"}
        fill(staged.path.parent / "projector", {"step 1": "weights"})
    assert content_of(tmp_path / "checkpoint") == {"rank 1": "state", "weights": "rank 0's"}
    assert content_of(tmp_path / "projector") == {"step 1": "weights"}
