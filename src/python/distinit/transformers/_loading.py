"""Finds the checkpoint to resume from, and loads weights from it or from the best one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers.trainer

from distinit import _atomic_files, _strict
from distinit._collectives import broadcast_object, on_every_rank, on_rank_zero, result_of_rank_zero
from distinit._core import Context
from distinit._patching import replaced
from distinit.torch import _manifest, _unsaved_state, _weights
from distinit.torch._file_fingerprints import newest_undamaged
from distinit.torch._sharding import whole_state
from distinit.torch._state import broadcast_parameters
from distinit.transformers import _folders, _sharded_files
from distinit.transformers._internals import looked_up_late
from distinit.transformers._renamed_weights import read_converted_weights
from distinit.transformers._sharding import Sharding


@dataclasses.dataclass
class Resumed:
    """The checkpoint that a call of `train()` starts from."""

    folder: Path
    # What distinit has added to it.
    state: dict[str, Any]


class Loading:
    """Checks and corrects the two places where one Trainer loads weights.

    They are a resume and `load_best_model_at_end`. During `train()`, Trainer's methods for both are
    replaced by ones that verify the files and convert renamed weights. All methods are collective.
    """

    def __init__(self, trainer: transformers.Trainer, dist: Context, sharding: Sharding) -> None:
        self._trainer = trainer
        self._sharding = sharding
        self._dist = dist
        self.baseline = _unsaved_state.Baseline()
        self._resumed: Resumed | None = None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Replaces Trainer's loading methods during one call of `train()`."""
        trainer, self._resumed = self._trainer, None
        on_every_rank(self._dist, self._recover, name="the recovery of checkpoints")
        load = looked_up_late(trainer, "_load_from_checkpoint")
        load_best = looked_up_late(trainer, "_load_best_model")
        with (
            replaced(transformers.trainer, get_last_checkpoint=self._find_newest),
            replaced(
                trainer,
                _load_from_checkpoint=functools.partial(self._resume, load),
                _load_best_model=functools.partial(self._load_best, load_best),
            ),
        ):
            yield

    def open(self, checkpoint: str | None) -> Resumed | None:
        """Reads our part of a checkpoint. Refuses a folder that is damaged on any host."""
        if checkpoint is None:
            return None
        folder = Path(checkpoint)

        def check_files() -> None:
            if self._dist.local_rank == 0:
                _folders.require_resumable(self._dist, folder)

        if self._resumed is None or self._resumed.folder != folder:
            on_every_rank(self._dist, check_files, name="the check of the checkpoint's files")
            self._resumed = Resumed(folder, _folders.read_state(folder))
        return self._resumed

    def find_automatically(self) -> str | None:
        """Returns rank 0's newest checkpoint that is not damaged, if it has any."""
        parent = Path(self._trainer.args.output_dir)
        newest = result_of_rank_zero(
            self._dist,
            lambda: newest_undamaged(_folders.checkpoints_in(parent), _folders.find_damage),
            name="the newest checkpoint",
        )
        return None if newest is None else str(newest)

    def _recover(self) -> None:
        if self._trainer.args.should_save:
            _atomic_files.finish_replacements(Path(self._trainer.args.output_dir))

    def _find_newest(self, parent: str) -> str | None:
        """Returns rank 0's newest checkpoint, since another host's disk may hold older ones."""
        newest = _folders.newest_whole_checkpoint(Path(parent)) if self._dist.rank == 0 else None
        return broadcast_object(self._dist, newest, name="the newest checkpoint")

    def _resume(
        self, load: Callable[..., None], checkpoint: str, *rest: Any, **options: Any
    ) -> None:
        resumed = self.open(checkpoint)
        assert resumed is not None
        self._sharding.apply()
        self.baseline.note_model(self._trainer.model)
        self._load_weights(
            resumed.folder, resumed.state, functools.partial(load, checkpoint, *rest, **options)
        )

    def _load_best(self, load: Callable[[], None]) -> None:
        """Only rank 0 is sure to have the folder, so the others take its model."""
        trainer, dist = self._trainer, self._dist
        folder = Path(trainer.state.best_model_checkpoint)
        state = _folders.read_state(folder) if dist.rank == 0 else {}
        on_rank_zero(dist, lambda: _folders.require_intact(dist, folder, state, only_model=True))
        sharded = _weights.sharded_fingerprints_of(trainer.model)
        before = _weights.fingerprints_of(trainer.model, sharded) if state else {}
        self._load_weights(folder, state, load)
        unsaved = broadcast_object(dist, _folders.read_unsaved_state(folder, state), name="model")
        _unsaved_state.restore(trainer.model, unsaved, trainer.args.device)
        caches = _weights.unsaved_buffer_names(trainer.model)

        def is_excused(name: str, fingerprint: str | None) -> bool:
            # A cache may have grown since the best step. And a subclass may have saved other values
            # on purpose, such as rounded ones. The fault to find is a tensor that was not loaded.
            return name in caches or fingerprint != before.get(name)

        saved = state.get(_manifest.FINGERPRINTS)
        _weights.require_loaded(dist, trainer.model, saved, str(folder), is_excused=is_excused)
        broadcast_parameters(dist, trainer.model)

    def _load_weights(self, folder: Path, state: dict[str, Any], load: Callable[[], None]) -> None:
        """`load` is Trainer's method or a subclass's, which reads an ordinary checkpoint."""
        if broadcast_object(self._dist, _folders.has_shards(state), name="checkpoint"):

            def load_shards(trainer: transformers.Trainer, *_: Any, **__: Any) -> None:
                _sharded_files.load_model(self._dist, trainer, folder)

            methods = dict.fromkeys(("_load_from_checkpoint", "_load_best_model"), load_shards)
            with replaced(transformers.Trainer, **methods):
                load()
            return
        with whole_state.accepted_by(self._trainer.model):
            self._load_converted(folder, state, load)

    def _load_converted(
        self, folder: Path, state: dict[str, Any], load: Callable[[], None]
    ) -> None:
        trainer = self._trainer
        model, warn = trainer.model, trainer._issue_warnings_after_load

        def check_and_warn(result: Any) -> None:
            if _manifest.FINGERPRINTS not in state:
                self._refuse_unknown_names(folder, result)
            warn(result)

        converted = read_converted_weights(model, folder)
        if converted is None:
            with replaced(trainer, _issue_warnings_after_load=check_and_warn):
                load()
            return
        result = model.load_state_dict(converted, strict=False)
        # Trainer would now load the tensors again, unconverted, wherever a name happens to fit.
        with (
            replaced(model, load_state_dict=lambda *_, **__: result),
            replaced(trainer, _issue_warnings_after_load=lambda _: check_and_warn(result)),
        ):
            load()

    def _refuse_unknown_names(self, folder: Path, result: Any) -> None:
        """For a checkpoint without fingerprints, this is all that can be verified."""
        parameters = self._trainer.model.named_parameters()
        trained = {name for name, parameter in parameters if parameter.requires_grad}
        missing = [name for name in result.missing_keys if name in trained]
        if missing and result.unexpected_keys:
            _strict.refuse(
                self._dist,
                f"{str(folder)!r} has no values for {len(missing)} of the model's parameters, such"
                f" as {missing[0]!r}, and has others that the model lacks, such as"
                f" {result.unexpected_keys[0]!r}; build the model as the first run did",
            )
