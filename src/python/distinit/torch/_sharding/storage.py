"""Stores state that holds sharded tensors, so that any number of ranks can load it.

The state is a nest of dictionaries, lists and tuples. `torch.distributed.checkpoint` writes its
tensors into a folder, where each rank adds a file with its own shards. One more file has the rest
of rank 0's state, and says which tensors were sharded. PyTorch's own tools can read the tensors.
"""

import contextlib
import copy
import dataclasses
import functools
import pickle
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_with_path

from distinit import _shards, _tensors
from distinit._collectives import broadcast_object, on_every_rank, on_rank_zero
from distinit._core import Context
from distinit._errors import Error, bad_input
from distinit.torch._sharding import units

_VERSION = 1
_SHARED_FOLDER = "the check that all hosts share a folder"
OUTLINE_FILE = "distinit_outline.pt"
# What PyTorch raises for a file that is missing or cut short.
_READ_ERRORS = (OSError, EOFError, RuntimeError, pickle.UnpicklingError)


def holds_shards(folder: Path) -> bool:
    return (folder / OUTLINE_FILE).is_file()


def require_shared(dist: Context, folder: Path) -> None:
    """Collective. Refuses rank 0's folder if a host cannot see it, long before the first save."""
    with contextlib.ExitStack() as cleanup:
        probes = []

        def make_probe() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            probe = cleanup.enter_context(
                tempfile.NamedTemporaryFile(prefix="_distinit-probe-", dir=folder.absolute())
            )
            probes.append(probe.name)

        on_rank_zero(dist, make_probe, name=_SHARED_FOLDER)
        [probe] = broadcast_object(dist, probes, name=_SHARED_FOLDER)
        on_every_rank(dist, lambda: _require_visible(Path(probe)), name=_SHARED_FOLDER)


def _require_visible(file: Path) -> None:
    if not file.is_file():
        raise bad_input(
            f"this rank cannot see a file that another rank has written in {str(file.parent)!r};"
            " save a sharded model in a folder that all hosts share"
        )


def save(dist: Context, state: Mapping[str, Any], folder: Path) -> None:
    """Collective. Writes into rank 0's `folder`, which all ranks must be able to reach."""
    # PyTorch's package is slow to import, and most scripts do not need it.
    from torch.distributed import checkpoint

    folder = _folder_of_rank_zero(dist, folder)
    tensors, record = _split(dist, state)
    metadata = checkpoint.save(tensors, checkpoint_id=folder)
    complete = functools.partial(_complete, folder, metadata, record)
    on_rank_zero(dist, complete, name="the end of a sharded checkpoint")


def start_save(
    dist: Context, state: Mapping[str, Any], folder: Path, process_group: Any
) -> Callable[[], None]:
    """Collective. As `save`, but it returns once it has copied the state.

    The result waits for the rest, on any thread. Nothing else may use `process_group` until then.
    """
    from torch.distributed import checkpoint

    folder = _folder_of_rank_zero(dist, folder)
    tensors, record = _split(dist, state)
    record = copy.deepcopy(record)
    written = checkpoint.async_save(tensors, checkpoint_id=folder, process_group=process_group)

    def finish() -> None:
        try:
            metadata = written.result()
        except checkpoint.CheckpointException as error:
            raise OSError(str(error)) from error
        if dist.rank == 0:
            _complete(folder, metadata, record)

    return finish


def find_damage(folder: Path) -> str | None:
    """Says which file of tensors is missing or has another size than it was written with."""
    try:
        sizes = torch.load(folder / OUTLINE_FILE, weights_only=True).get("sizes", {})
    except pickle.UnpicklingError:
        # The outline holds the script's own objects, which only its framework may load.
        return None
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{str(folder / name)!r} is missing or cut short"
    return None


def _folder_of_rank_zero(dist: Context, folder: Path) -> Path:
    return Path(broadcast_object(dist, str(folder.absolute()), name="a sharded checkpoint"))


def _split(dist: Context, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the tensors for PyTorch to write, and the record of all the rest."""
    # PyTorch's tools expect a model's tensors under one key.
    tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    is_sharded: dict[str, bool] = {}

    def set_aside(path: tuple[Any, ...], value: Any) -> Any:
        is_plain = isinstance(value, Tensor) and _tensors.has_plain_values(value)
        if not (_shards.is_sharded(value) or (is_plain and len(path) > 1 and dist.rank == 0)):
            return value
        part, _, name = _key_of(path).partition(".")
        tensors[part][name], is_sharded[_key_of(path)] = value, not is_plain
        return None

    outline = tree_map_with_path(set_aside, dict(state))
    return dict(tensors), {"version": _VERSION, "outline": outline, "is_sharded": is_sharded}


def _complete(folder: Path, metadata: Any, record: dict[str, Any]) -> None:
    names = sorted({place.relative_path for place in metadata.storage_data.values()})
    for name in names:
        _require_visible(folder / name)
    sizes = {name: (folder / name).stat().st_size for name in (*names, ".metadata")}
    torch.save({**record, "sizes": sizes}, folder / OUTLINE_FILE)


def load(
    dist: Context, folder: Path, module: torch.nn.Module, *, weights_only: bool | None = True
) -> dict[str, Any]:
    """Collective. Returns the state, sharded over the ranks of `module`, or whole if it is not."""
    from torch.distributed import checkpoint

    units.reshard(module)
    sharded = next(filter(_shards.is_sharded, module.parameters()), None)
    state: dict[str, Any] = {}

    def read() -> None:
        try:
            state.update(_read(folder, sharded, weights_only))
        except Error:
            raise
        except (*_READ_ERRORS, checkpoint.CheckpointException) as error:
            raise bad_input(
                f"cannot read the sharded checkpoint {str(folder)!r}; all hosts must see that"
                f" folder, and if it is damaged, use another one\n{error}"
            ) from error

    on_every_rank(dist, read, name="the loading of a sharded checkpoint")
    return state


def _read(folder: Path, like: Any, weights_only: bool | None) -> dict[str, Any]:
    """The sharded tensors get the mesh and the device of the tensor `like`, unless that is None."""
    from torch.distributed import checkpoint
    from torch.distributed.tensor import empty

    record = torch.load(folder / OUTLINE_FILE, map_location="cpu", weights_only=weights_only)
    if record["version"] != _VERSION:
        raise bad_input(
            f"the sharded checkpoint {str(folder)!r} has version {record['version']}, and this"
            f" release reads version {_VERSION}; upgrade distinit"
        )
    stored = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {}
    for key, is_sharded in record["is_sharded"].items():
        shape, dtype = stored[key].size, stored[key].properties.dtype
        if is_sharded and like is not None:
            layout = {"device_mesh": like.device_mesh, "placements": like.placements}
            tensors[key] = empty(shape, dtype=dtype, **layout).to(like.device)
        else:
            tensors[key] = torch.empty(shape, dtype=dtype, device="cpu")
    with warnings.catch_warnings():
        # Each rank reads its own shards on purpose, which PyTorch takes for a mistake.
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        checkpoint.load(tensors, checkpoint_id=folder, no_dist=True)
    state: dict[str, Any] = tree_map_with_path(
        lambda path, value: tensors.get(_key_of(path), value), record["outline"]
    )
    return state


def _key_of(path: tuple[Any, ...]) -> str:
    """Such as "state.0.exp_avg". Each step of a path has one field: a key, an index or a name."""
    return ".".join(str(*dataclasses.astuple(step)) for step in path)
