"""Makes Trainer's checkpoints atomic: it writes in a scratch folder, which is then renamed."""

import contextlib
import functools
import shutil
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers.trainer
import transformers.trainer_utils

from distinit import _atomic_files
from distinit._collectives import broadcast_object
from distinit._core import Group
from distinit._patching import replaced
from distinit.transformers._sharded_files import files_of_other_format

# Trainer's methods that write into a checkpoint. Their first argument is its folder.
_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


class CheckpointAdditions(NamedTuple):
    # It is collective, and gets the folder that is being written.
    add_shards: Callable[[Path], None]
    # The ranks that save call these before and after Trainer writes its state.
    correct_state: Callable[[], None]
    add_files: Callable[[Path], None]


@contextlib.contextmanager
def atomic_removals() -> Iterator[None]:
    """Makes Trainer rename an old checkpoint before deleting it, so a kill leaves no part."""
    careful = types.SimpleNamespace(**vars(shutil) | {"rmtree": _atomic_files.remove_atomically})
    with (
        replaced(transformers.trainer, shutil=careful),
        replaced(transformers.trainer_utils, shutil=careful),
    ):
        yield


def save_atomically(
    group: Group,
    trainer: Any,
    folder: Path,
    save: Callable[[], None],
    additions: CheckpointAdditions,
) -> None:
    """Collective. `save` calls the Trainer's `_save_checkpoint`, which may be a subclass's.

    Only the stock method is staged, since a subclass writes to paths that it has computed itself.
    """
    stock, was_staged = transformers.Trainer._save_checkpoint, False

    def save_staged(*arguments: Any, **options: Any) -> None:
        nonlocal was_staged
        was_staged = True
        with _staged(group, trainer, folder, additions) as staged:
            additions.add_shards(staged)
            stock(*arguments, **options)

    with replaced(transformers.Trainer, _save_checkpoint=save_staged):
        save()
    if was_staged:
        return
    additions.add_shards(folder)
    if trainer.args.should_save and folder.is_dir():
        additions.correct_state()
        additions.add_files(folder)


@contextlib.contextmanager
def _staged(
    group: Group, trainer: Any, folder: Path, additions: CheckpointAdditions
) -> Iterator[Path]:
    """Redirects Trainer's writes for `folder` to a scratch folder, and commits that.

    Trainer writes its state last, and then uploads the folder and deletes older ones. So that write
    is the moment to add our files and to commit.
    """
    with _atomic_files.staged_folder(folder) as staged, contextlib.ExitStack() as redirections:

        def redirected(write: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(write)
            def write_staged(output_dir: Any = None, *arguments: Any, **options: Any) -> None:
                is_checkpoint = output_dir is not None and Path(output_dir) == folder
                write(str(staged.path) if is_checkpoint else output_dir, *arguments, **options)

            return write_staged

        def save_state_and_commit(json_path: str) -> None:
            file = Path(json_path)
            if file.parent != folder:
                type(trainer.state).save_to_json(trainer.state, json_path)
                return
            redirections.close()
            staged.path.mkdir(exist_ok=True)
            additions.correct_state()
            trainer.state.save_to_json(str(staged.path / file.name))
            additions.add_files(staged.path)
            staged.commit(superseded=files_of_other_format(trainer))

        writers = {name: redirected(getattr(trainer, name)) for name in _WRITERS}
        redirections.enter_context(replaced(trainer, **writers))
        redirections.enter_context(replaced(trainer.state, save_to_json=save_state_and_commit))
        yield staged.path
        # A subclass may have written on the other ranks too. Their files join the committed ones.
        staged.committed = broadcast_object(group, staged.committed, name="checkpoint")
