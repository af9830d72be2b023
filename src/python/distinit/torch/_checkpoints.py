"""`Checkpoints`, which saves and resumes a training loop of the user's own."""

import contextlib
import functools
import json
import operator
import os
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from distinit import _atomic_files, _core, _shards, _stopping
from distinit._collectives import allgather_object, on_every_rank, on_rank_zero, result_of_rank_zero
from distinit._core import Context
from distinit._errors import bad_input
from distinit._sharing import errors_shared
from distinit.torch import _background, _manifest, _spot_check_record, _unsaved_state, _weights
from distinit.torch._file_fingerprints import (
    damage_by_record,
    fingerprints_of_files,
    newest_undamaged,
    write_record,
)
from distinit.torch._loader import StepLoader
from distinit.torch._rank import generator_states, set_generator_states
from distinit.torch._sharding import storage, units

_VERSION = 1
_PREFIX = "step-"
_RECORD_FILE, _STATE_FILE, _SHARDS_FOLDER = "distinit_state.json", "state.pt", "shards"
_NAME = "Checkpoints"


class Checkpoints:
    """Saves a training in `folder`, and resumes it with the same bits on any number of ranks.

    `state` names the objects to save: the model, the optimizer, the `StepLoader`, and anything else
    with `state_dict` and `load_state_dict`. They must be the same on all ranks, or sharded by
    FSDP2. A checkpoint is written every `every` steps, in the background unless `background` is
    false. The newest `keep` are kept. All hosts must see the folder, and all calls are collective.

    Until `close`, SIGTERM and SIGUSR1 make the next `save` write a checkpoint and exit with status
    75. Leaving a `with` block closes it too.
    """

    def __init__(
        self,
        dist: Context,
        folder: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: int = 1,
        keep: int = 3,
        background: bool = True,
    ) -> None:
        with errors_shared(dist):
            _require_arguments(state, every=every, keep=keep)
            self._folder = Path(folder).absolute()
        self._dist = dist
        self._objects = dict(state)
        self._every = every
        self._keep = keep
        self._is_in_background = background
        modules = {name: item for name, item in state.items() if isinstance(item, torch.nn.Module)}
        self._modules = torch.nn.ModuleList(modules.values())
        self._baselines = {name: _unsaved_state.Baseline() for name in modules}
        for name, module in modules.items():
            self._baselines[name].note_model(module)
            self._baselines[name].note_attributes()
            _spot_check_record.folders_of.setdefault(module, []).append(
                _spot_check_record.CheckpointFolder(self._folder, _finished_checkpoints_in)
            )
        storage.require_shared(dist, self._folder)
        # The step of the newest checkpoint that belongs to this run.
        self._last_step: int | None = None
        self._pending: Future[None] | None = None
        self._host_copy = _background.HostCopy()
        self._process_group: Any = None
        self._signals = contextlib.ExitStack()
        self._signals.enter_context(_stopping.signals_caught(dist))

    def resume(self) -> int:
        """Loads the newest checkpoint, and returns the steps that it has taken; 0 if there is none.

        A damaged one is renamed, and an older one is used. Settings that affect the bits must be
        those of the saved run. A `StepLoader` goes on in the pass in which `save` was called, even
        if no step is left of it. So count the epochs from its `epoch`.
        """
        self.wait()
        dist = self._dist
        folder, record = result_of_rank_zero(dist, self._find_newest, name=_NAME)
        if folder is None:
            self._last_step = 0
            return 0
        if storage.holds_shards(folder / _SHARDS_FOLDER):
            state = storage.load(dist, folder / _SHARDS_FOLDER, self._modules)
        else:
            state = {}
            on_every_rank(dist, lambda: state.update(_read(folder / _STATE_FILE)), name=_NAME)
        saved = state["objects"]
        on_every_rank(dist, lambda: self._require_same_names(saved, folder), name=_NAME)
        # A loader takes the checkpoint's seed, which the manifest then compares.
        for name in self._loaders():
            self._objects[name].load_state_dict(saved.pop(name))
        _manifest.require_same_settings(dist, record, self._settings(), str(folder))
        on_every_rank(dist, lambda: self._load(saved, state), name=_NAME)
        self._last_step = step = int(record["step"])
        return step

    def save(self, step: int, *, force: bool = False) -> None:
        """Call this after each step, with the number of steps taken so far.

        It writes a checkpoint if one is due, or with `force`. After a stop signal it writes one and
        exits. It raises the error of an earlier save that has failed in the background.
        """
        with errors_shared(self._dist):
            if operator.index(step) < 0:
                raise bad_input(f"a checkpoint cannot be at step {step}; pass the steps taken")
        own = _core.has_caught_stop_signal(), self._pending is not None and self._pending.done()
        signals, finished = zip(*allgather_object(self._dist, own, name=_NAME), strict=True)
        if all(finished):
            self.wait()
        must_stop = any(signals) and _stopping.should_stop(self._dist)
        if (force or must_stop or step % self._every == 0) and step != self._last_step:
            self._start_save(operator.index(step))
        if must_stop or not self._is_in_background:
            self.wait()
        if must_stop:
            _stopping.exit_after_saving(self._dist, "the same command")

    def wait(self) -> None:
        """Returns once the last checkpoint is on the disk."""
        pending, self._pending = self._pending, None
        if pending is not None:
            on_every_rank(self._dist, lambda: _background.finish(pending), name=_NAME)

    def close(self) -> None:
        """Waits for the last checkpoint, and gives the stop signals their usual effect again."""
        with self._signals:
            self.wait()

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error, the other ranks may never come to a collective call.
        if kind is None:
            self.close()
        self._signals.close()

    # Resuming

    def _find_newest(self) -> tuple[Path | None, dict[str, Any]]:
        _atomic_files.finish_replacements(self._folder)
        _atomic_files.remove_partial_writes(self._folder)
        checkpoints = _finished_checkpoints_in(self._folder)
        folder = newest_undamaged(checkpoints, _find_damage)
        record = {} if folder is None else json.loads((folder / _RECORD_FILE).read_bytes())
        if folder is not None and record.get("version") != _VERSION:
            raise bad_input(
                f"the checkpoint {str(folder)!r} has version {record.get('version')}, and this"
                f" release reads version {_VERSION}; upgrade distinit"
            )
        return folder, record

    def _require_same_names(self, saved: Mapping[str, Any], folder: Path) -> None:
        if saved.keys() != self._objects.keys():
            raise bad_input(
                f"the checkpoint {str(folder)!r} holds {sorted(saved)}, and this run has"
                f" {sorted(self._objects)}; pass the same state, or choose another folder"
            )

    def _load(self, saved: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        units.reshard(self._modules)
        for name, own in saved.items():
            self._objects[name].load_state_dict(own)
        for name, unsaved in state["unsaved"].items():
            module = self._objects[name]
            place = next(module.parameters(), torch.empty(0)).device
            _unsaved_state.restore(module, unsaved, place)
        set_generator_states(self._dist, state["generators"])

    # Saving

    def _start_save(self, step: int) -> None:
        self.wait()
        dist = self._dist
        if self._last_step is None or step < self._last_step:
            on_rank_zero(dist, self._require_no_checkpoints, name=_NAME)
        with errors_shared(dist):
            state = self._state()
            record = {"version": _VERSION, "step": step, _manifest.MANIFEST: self._settings()}
        blocks, staged = contextlib.ExitStack(), []

        def stage() -> None:
            staging = _atomic_files.staged_folder(self._folder / f"{_PREFIX}{step}")
            staged.append(blocks.enter_context(staging))
            staged[0].path.mkdir()

        on_rank_zero(dist, stage, name=_NAME)
        write = self._start_writing(state, staged[0].path if staged else self._folder)

        def write_and_commit() -> None:
            with blocks:
                write()
                if staged:
                    self._commit(staged[0], record)

        self._pending, self._last_step = _background.start(write_and_commit), step

    def _start_writing(self, state: dict[str, Any], folder: Path) -> Callable[[], None]:
        """Collective. Copies the state, and returns the work that is left for the background."""
        if any(map(_shards.is_sharded, self._modules.parameters())):
            if self._process_group is None:
                has_host = "nccl" not in torch.distributed.get_backend()
                self._process_group = torch.distributed.new_group(
                    backend=None if has_host else "gloo"
                )
            return storage.start_save(
                self._dist, state, folder / _SHARDS_FOLDER, self._process_group
            )
        if self._dist.rank != 0:
            return lambda: None
        return functools.partial(torch.save, self._host_copy.of(state), folder / _STATE_FILE)

    def _commit(self, staged: _atomic_files.StagedFolder, record: dict[str, Any]) -> None:
        files = list(filter(Path.is_file, staged.path.rglob("*")))
        for file in files:
            if file.suffix == ".pt":
                _read(file, mmap=True)
        record = {**record, "files": fingerprints_of_files(staged.path, files)}
        write_record(staged.path / _RECORD_FILE, record)
        staged.commit(superseded=("*",))
        for old in list(_atomic_files.numbered_folders(self._folder, _PREFIX))[: -self._keep]:
            _atomic_files.remove_atomically(old, ignore_errors=True)

    def _require_no_checkpoints(self) -> None:
        if found := _atomic_files.numbered_folders(self._folder, _PREFIX):
            raise bad_input(
                f"{str(self._folder)!r} has a checkpoint of step {max(found.values())}, which this"
                " save does not follow on; call resume() first and count on from its result, or"
                " choose another folder"
            )

    def _state(self) -> dict[str, Any]:
        units.reshard(self._modules)
        unsaved = {}
        for name, baseline in self._baselines.items() if self._dist.rank == 0 else ():
            # The state has all parameters, so only the buffers need to be compared.
            tensors = _weights.tensors_of(baseline.module)
            buffers = tensors.keys() & dict(baseline.module.named_buffers())
            fingerprints = {key: _weights.fingerprint_of(tensors[key]) for key in buffers}
            unsaved[name] = baseline.unsaved_state(fingerprints, lambda _name: True)
        # The code that follows an epoch's loop, such as a scheduler's step, must not be skipped.
        objects = {
            name: item._state_within_pass() if isinstance(item, StepLoader) else item.state_dict()
            for name, item in self._objects.items()
        }
        return {
            "objects": objects,
            "unsaved": unsaved,
            "generators": generator_states(self._dist),
        }

    def _settings(self) -> dict[str, str]:
        settings = _manifest.settings_of_job(self._dist, self._modules)
        loaders = self._loaders()
        if loaders:
            return settings | _manifest.settings_of_loader(self._objects[loaders[0]])
        return settings | {"seed": str(self._dist.master_seed)}

    def _loaders(self) -> list[str]:
        return [name for name, item in self._objects.items() if isinstance(item, StepLoader)]


def _require_arguments(state: Mapping[str, Any], **counts: Any) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise bad_input(f"{name} cannot be {count!r}; use a whole number from 1 up")
    if not isinstance(state, Mapping) or not state:
        raise bad_input('the state must be a dictionary, such as {"model": model}')
    for name, item in state.items():
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise bad_input(
                f"{name!r} is a {type(item).__name__}, which cannot be saved; pass an object with"
                " state_dict and load_state_dict"
            )


def _finished_checkpoints_in(folder: Path) -> dict[Path, int]:
    _background.wait_for_all()
    return _atomic_files.numbered_folders(folder, _PREFIX)


def _find_damage(folder: Path) -> str | None:
    if not any((folder / name).exists() for name in (_RECORD_FILE, _STATE_FILE, _SHARDS_FOLDER)):
        raise bad_input(
            f"{str(folder)!r} was not written by Checkpoints; move it, or choose another folder"
        )
    return damage_by_record(folder / _RECORD_FILE)


def _read(file: Path, *, mmap: bool = False) -> dict[str, Any]:
    """A save reads its file too, so that a state that cannot be loaded is noticed in time."""
    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=mmap))
    except pickle.UnpicklingError as error:
        raise bad_input(
            "a state_dict holds an object that cannot be loaded safely; use tensors, numbers,"
            f" strings, lists and dictionaries, or torch.serialization.add_safe_globals\n{error}"
        ) from error
