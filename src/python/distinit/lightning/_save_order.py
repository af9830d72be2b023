"""Moves Lightning's saves to moments from which a resumed run can continue exactly."""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from distinit._patching import replaced

_SAVING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class DeferredSaves:
    """Holds back the hooks in which a trainer's `ModelCheckpoint`s save, and runs them later.

    Lightning calls those hooks before the module's, where an EMA teacher is often updated. A resume
    does not repeat the module's hook, so its effect would be lost. Also, each file holds the states
    of all `ModelCheckpoint`s, so it is written again if a later one finds a new best model.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        savers = [saver for saver in trainer.callbacks if isinstance(saver, ModelCheckpoint)]
        # Those that keep a best score go first, so that few files have to be written again.
        self._savers = sorted(
            savers, key=lambda saver: (saver.monitor is None, bool(saver.save_last))
        )
        # By the name of a hook, and then by the position in `_savers`.
        self._pending: dict[str, dict[int, Callable[[], None]]] = defaultdict(dict)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for index, saver in enumerate(self._savers):
                hooks = {
                    hook: functools.partial(self._defer, hook, index, getattr(saver, hook))
                    for hook in _SAVING_HOOKS
                }
                patches.enter_context(replaced(saver, **hooks))
            yield

    def run(self, hook: str) -> None:
        """Collective. Makes the calls of `hook` that were held back."""
        if hook not in self._pending:
            return
        # Each save so far, with the scores that its file holds.
        saves: list[tuple[Callable[[], None], list[Any]]] = []

        def save_and_note(save: Callable[..., None], *arguments: Any, **options: Any) -> None:
            saves.append((functools.partial(save, *arguments, **options), self._scores()))
            save(*arguments, **options)

        # `self.log` needs the name of the running hook.
        with replaced(self._trainer.lightning_module, _current_fx_name=hook):
            for index, call in sorted(self._pending.pop(hook).items()):
                saver = self._savers[index]
                noting = functools.partial(save_and_note, saver._save_checkpoint)
                with replaced(saver, _save_checkpoint=noting):
                    call()
        for save_again, scores in saves:
            if not all(map(operator.is_, scores, self._scores())):
                save_again()

    def _defer(self, hook: str, index: int, method: Callable[..., None], *arguments: Any) -> None:
        self._pending[hook][index] = functools.partial(method, *arguments)

    def _scores(self) -> list[Any]:
        """A `ModelCheckpoint` gets a new `current_score` whenever a model joins its best ones."""
        return [saver.current_score for saver in self._savers]
