"""`save_state` and `load_state`: Accelerate's own files, written atomically and verified.

distinit adds the loaders' positions, a manifest and fingerprints. A sharded model and the
optimizers go into folders of shards, which have Accelerate's names.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import torch

from distinit import _atomic_files
from distinit._collectives import barrier, on_every_rank, result_of_rank_zero
from distinit._core import Context
from distinit._errors import bad_input
from distinit._patching import replaced
from distinit.accelerate._loop import Loop
from distinit.torch import _manifest, _unsaved_state, _weights
from distinit.torch._file_fingerprints import fingerprints_of_files, require_unchanged
from distinit.torch._sharding import storage, units

_VERSION = 1
_STATE_FILE = "distinit_state.json"
_UNSAVED_STATE_FILE = "distinit_model_state.pt"
_MODEL_FOLDER, _OPTIMIZER_FOLDER = "pytorch_model_fsdp_{}", "optimizer_{}"
# All ranks have the same random generators, so one file serves any number of them.
_RANK_OF_GENERATORS = 0
# An older checkpoint in the same folder may have these files in the other format.
_SUPERSEDED = (
    "pytorch_model*",
    "model*.safetensors",
    "optimizer*",
    "random_states_*",
    "distinit_*",
)


class Checkpoints:
    """Saves and loads the state of one `Accelerator`."""

    def __init__(self, accelerator: accelerate.Accelerator, dist: Context, loop: Loop) -> None:
        self._accelerator = accelerator
        self._dist = dist
        self._loop = loop
        self._baselines: list[_unsaved_state.Baseline] = []

    def note_models(self) -> None:
        """Collective. Remembers each newly prepared model as the script has built it."""
        known = {baseline.module: baseline for baseline in self._baselines}
        models = self._accelerator._models
        self._baselines = [known.get(model) or _unsaved_state.Baseline() for model in models]
        for baseline, model in zip(self._baselines, models, strict=True):
            baseline.note_model(model)
            baseline.note_attributes()

    # Saving

    def save(self, given: Any, save_stock_files: Callable[[str], object]) -> Path:
        """Collective for a sharded model. Otherwise the main process may call it alone."""
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        self.note_models()
        folder = self._folder_to_save(given)
        is_saving = accelerator.is_main_process or (
            project.save_on_each_node
            and accelerator.is_local_main_process
            and not self._loop.is_sharded
        )
        if is_saving and project.automatic_checkpoint_naming and (folder / _STATE_FILE).exists():
            raise bad_input(
                f"{str(folder)!r} exists already; load the newest checkpoint first, or set the"
                " ProjectConfiguration's iteration"
            )
        write = functools.partial(self._write, accelerate.accelerator.save_accelerator_state)
        # Accelerate first asks for each model's state. Later calls are those of the script's hooks.
        getters = itertools.chain(
            [_own_state_dict] * len(accelerator._models),
            itertools.repeat(accelerator.get_state_dict),
        )

        def get_state_dict(*arguments: Any, **options: Any) -> Any:
            return next(getters)(*arguments, **options)

        with _atomic_files.staged_folder(folder) as staged:
            with (
                replaced(project, automatic_checkpoint_naming=False),
                replaced(accelerator, get_state_dict=get_state_dict),
                replaced(
                    accelerate.accelerator,
                    save_accelerator_state=functools.partial(write, is_saving),
                ),
            ):
                save_stock_files(str(staged.path))
            fingerprints = [
                _weights.fingerprints_of(model) if is_saving or units.is_sharded(model) else {}
                for model in accelerator._models
            ]
            if is_saving:
                self._write_additions(staged.path, fingerprints)
                staged.commit(superseded=_SUPERSEDED)
            else:
                # What a hook has written on this rank joins the checkpoint, but replaces nothing.
                staged.committed = {entry.name for entry in folder.glob("*")}
                with contextlib.suppress(OSError):
                    staged.path.rmdir()
        if is_saving and project.automatic_checkpoint_naming and project.total_limit is not None:
            for old in _numbered_folders(folder.parent)[: -max(project.total_limit, 1)]:
                _atomic_files.remove_atomically(old, ignore_errors=True)
        return folder

    def _folder_to_save(self, given: Any) -> Path:
        project = self._accelerator.project_configuration
        if project.automatic_checkpoint_naming:
            return Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
        if given is None:
            raise bad_input("save_state needs a folder; pass one, or automatic_checkpoint_naming")
        return Path(given).expanduser().resolve()

    def _write(
        self,
        stock: Callable[..., object],
        is_saving: bool,
        folder: str,
        weights: list[Any],
        optimizers: list[Any],
        schedulers: list[Any],
        loaders: list[Any],
        _rank: int,
        *rest: Any,
        **options: Any,
    ) -> None:
        """Takes the place of Accelerate's function, after the script's hooks have run."""
        if self._loop.is_sharded:
            for index, state in enumerate(weights):
                path = Path(folder, _MODEL_FOLDER.format(index))
                storage.save(self._dist, {"model": state}, path)
            for index, optimizer in enumerate(optimizers):
                path = Path(folder, _OPTIMIZER_FOLDER.format(index))
                storage.save(self._dist, {"optimizer": optimizer.state_dict()}, path)
            weights, optimizers = [], []
        if is_saving:
            stock(
                folder,
                weights,
                optimizers,
                schedulers,
                loaders,
                _RANK_OF_GENERATORS,
                *rest,
                **options,
            )

    def _write_additions(self, folder: Path, fingerprints: list[dict[str, str]]) -> None:
        accelerator, loop = self._accelerator, self._loop
        unsaved = [
            baseline.unsaved_state(of_model, lambda _name: True)
            for baseline, of_model in zip(self._baselines, fingerprints, strict=True)
        ]
        if any(unsaved):
            torch.save(unsaved, folder / _UNSAVED_STATE_FILE)
        loaders = accelerator._dataloaders
        trained = loaders.index(loop.training_loader) if loop.training_loader in loaders else None
        state = {
            "version": _VERSION,
            "steps": loop.steps_done,
            "iteration": accelerator.project_configuration.iteration,
            "loaders": [loader.state_dict() for loader in loaders],
            "training_loader": trained,
            **({} if trained is None else {_manifest.MANIFEST: self._settings()}),
            "models": fingerprints,
            "files": fingerprints_of_files(folder, filter(Path.is_file, folder.rglob("*"))),
        }
        (folder / _STATE_FILE).write_text(json.dumps(state, indent=2) + "\n")

    def _settings(self) -> dict[str, str]:
        accelerator, loader = self._accelerator, self._loop.training_loader
        assert loader is not None
        options = {
            "mixed_precision": accelerator.mixed_precision,
            "dynamo_backend": accelerator.state.dynamo_plugin.backend,
        }
        module = torch.nn.ModuleList(accelerator._models)
        return _manifest.settings_of(loader.steps, module, "accelerate", options)

    # Loading

    def load(self, given: Any, load_stock_files: Callable[[str], object]) -> None:
        """Collective. A checkpoint of the stock Accelerator is loaded without the checks."""
        dist = self._dist
        self._loop.abandon_step()
        self.note_models()
        # The main process may still be saving.
        barrier(dist, name="load_state")
        folder = self._folder_to_load(given)
        state: dict[str, Any] = {}
        on_every_rank(dist, lambda: state.update(self._read_state(folder)), name="load_state")

        read = functools.partial(self._read, accelerate.accelerator.load_accelerator_state)
        with replaced(accelerate.accelerator, load_accelerator_state=read):
            load_stock_files(str(folder))
        if state:
            self._restore_models(folder, state)
            self._restore_progress(folder, state)

    def _folder_to_load(self, given: Any) -> Path:
        project = self._accelerator.project_configuration
        if given is None and not project.automatic_checkpoint_naming:
            raise bad_input("load_state needs a folder; pass the one that save_state returned")
        folder = None if given is None else Path(given).expanduser()
        parent = Path(project.project_dir, "checkpoints") if folder is None else folder.parent

        def find() -> list[Path]:
            _atomic_files.finish_replacements(parent)
            return _numbered_folders(parent)

        found = result_of_rank_zero(self._dist, find, name="load_state")
        if folder is None and not found:
            raise bad_input(f"{str(parent)!r} has no checkpoint; save one first")
        return folder or found[-1]

    def _read_state(self, folder: Path) -> dict[str, Any]:
        file = folder / _STATE_FILE
        if not folder.is_dir():
            raise bad_input(f"{str(folder)!r} is no folder; all hosts must see the checkpoint")
        if not file.exists():
            return {}
        try:
            state = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise bad_input(f"{file} is damaged ({error}); use another checkpoint") from error
        if state.get("version") != _VERSION or "loaders" not in state:
            raise bad_input(
                f"{file} is not from an Accelerator of this release, which reads version"
                f" {_VERSION}; pass a folder that save_state has written, or upgrade distinit"
            )
        if self._dist.local_rank == 0:
            require_unchanged(self._dist, folder, state["files"])
        return state

    def _read(
        self,
        stock: Callable[..., Any],
        folder: str,
        models: list[Any],
        optimizers: list[Any],
        schedulers: list[Any],
        loaders: list[Any],
        _rank: int,
        *rest: Any,
        **options: Any,
    ) -> Any:
        """Takes the place of Accelerate's function, after the script's hooks have run."""
        parts = (_MODEL_FOLDER, _OPTIMIZER_FOLDER)
        if any(storage.holds_shards(Path(folder, part.format(0))) for part in parts):
            layout = torch.nn.ModuleList(self._accelerator._models)
            for index, model in enumerate(models):
                state = storage.load(self._dist, Path(folder, _MODEL_FOLDER.format(index)), layout)
                model.load_state_dict(state["model"])
            for index, optimizer in enumerate(optimizers):
                path = Path(folder, _OPTIMIZER_FOLDER.format(index))
                optimizer.load_state_dict(storage.load(self._dist, path, layout)["optimizer"])
            models, optimizers = [], []
        elif self._loop.is_sharded:
            raise bad_input(
                f"{folder!r} was not saved by distinit with FSDP2, so a sharded model cannot resume"
                " from it; turn FSDP off, or load the weights before accelerator.prepare"
            )
        return stock(
            folder, models, optimizers, schedulers, loaders, _RANK_OF_GENERATORS, *rest, **options
        )

    def _restore_models(self, folder: Path, state: dict[str, Any]) -> None:
        accelerator, unsaved = self._accelerator, []
        if _UNSAVED_STATE_FILE in state["files"]:
            unsaved = torch.load(folder / _UNSAVED_STATE_FILE, weights_only=True)
        for model, of_model in zip(accelerator._models, unsaved, strict=False):
            _unsaved_state.restore(model, of_model, accelerator.device)
        for model, saved in zip(accelerator._models, state["models"], strict=False):
            _weights.require_loaded(self._dist, model, saved, str(folder))

    def _restore_progress(self, folder: Path, state: dict[str, Any]) -> None:
        """A script may load a checkpoint only to evaluate it, so the settings are checked later."""
        loop, loaders = self._loop, self._accelerator._dataloaders
        self._accelerator.project_configuration.iteration = state["iteration"]
        loop.steps_done, loop.has_unused_gradients = state["steps"], False
        for loader, saved in zip(loaders, state["loaders"], strict=False):
            shape = saved["micro_batches"], saved.get("max_ranks")
            if shape == (loop.micro_batches, loop.max_ranks):
                loader.load_state_dict(saved)
        trained = state["training_loader"]
        if trained is None:
            return
        resumed = loop.training_loader = loaders[trained] if trained < len(loaders) else None

        def check() -> None:
            if resumed is None:
                raise bad_input(
                    "the training loader was not prepared when load_state was called, so it would"
                    " start afresh; prepare the loaders first, in the order of the saved run"
                )
            _manifest.require_same_settings(self._dist, state, self._settings(), str(folder))

        loop.before_next_step = check


def _own_state_dict(model: torch.nn.Module, unwrap: bool = False) -> Any:
    """Unlike `get_state_dict`, this does not gather a sharded model."""
    units.reshard(model)
    return model.state_dict()


def _numbered_folders(parent: Path) -> list[Path]:
    """The automatically named checkpoints, oldest first."""
    return list(_atomic_files.numbered_folders(parent, "checkpoint_"))
