"""Moves Lightning's saves to moments from which a run can go on exactly.

A resume does not repeat the rest of the hook that saved. But Lightning calls `ModelCheckpoint`
before the module's `on_train_batch_end`, where an EMA teacher is often updated. And of several
`ModelCheckpoint`s, the first saves the others' states before they have seen the new metrics.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from distinit._patching import replaced


@contextlib.contextmanager
def saves_come_last(trainer: Any, at_end_of_step: Callable[[], None]) -> Iterator[None]:
    """Those that keep the best models go first, and those that a run resumes from go last."""
    listed = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
    savers = sorted(listed, key=lambda saver: saver.monitor is None or bool(saver.save_last))
    after_validation = _in_turn([saver.on_validation_end for saver in savers])
    after_epoch = _in_turn([saver.on_train_epoch_end for saver in savers])
    after_step = _in_turn([saver.on_train_batch_end for saver in savers])
    # The arguments of the call of `on_train_batch_end` that is put off.
    put_off: list[tuple[Any, ...]] = []

    connector = trainer._logger_connector
    end_batch = connector.on_batch_end

    # Lightning calls this right after the module's hook, in evaluation too.
    def save_and_end_batch() -> None:
        if put_off:
            after_step(*put_off.pop())
        if trainer.training:
            at_end_of_step()
        end_batch()

    def put_off_saving(*arguments: Any) -> None:
        put_off.append(arguments)

    # The last one in Lightning's list makes the calls for all.
    for_all = {
        "on_validation_end": after_validation,
        "on_train_epoch_end": after_epoch,
        "on_train_batch_end": put_off_saving,
    }
    with contextlib.ExitStack() as patches:
        patches.enter_context(replaced(connector, on_batch_end=save_and_end_batch))
        for saver in listed:
            hooks = for_all if saver is listed[-1] else dict.fromkeys(for_all, _in_turn([]))
            patches.enter_context(replaced(saver, **hooks))
        yield


def _in_turn(hooks: list[Callable[..., None]]) -> Callable[..., None]:
    def call_each(*arguments: Any) -> None:
        for hook in hooks:
            hook(*arguments)

    return call_each
