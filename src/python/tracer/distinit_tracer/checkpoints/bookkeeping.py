"""Says which parts of a checkpoint do not count, since they differ between runs that are equal.

These are times, paths, logs, the states of random generators, and whatever records the number of
ranks. Fingerprints do not count either: they would only repeat each difference between tensors.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from distinit_tracer.checkpoints.entries import Entries, Name

STATE_FILE = "distinit_state.json"
TRAINER_STATE_FILE = "trainer_state.json"
# The key under which a checkpoint of Lightning has distinit's additions.
LIGHTNING_KEY = "distinit"

# A save that was killed leaves a name that starts with "_distinit-".
_FILES = ("training_args.bin", "rng_state*.pth", "random_states_*.pkl", ".*", "_distinit-*")
_OF_STATE_FILE = ("checksum", "files", "fingerprints", "models", "progress", "iteration")
_OF_LIGHTNING = ("loops", "hyper_parameters", "datamodule_hyper_parameters")
_OF_LIGHTNING_ADDITIONS = ("fingerprints", "metrics", "totals")
# These keys identify the states of Lightning's ModelCheckpoint and Timer, and of their subclasses.
_CALLBACK_KEYS = ("best_model_path", "time_elapsed")


def is_bookkeeping(file_name: str) -> bool:
    return any(fnmatchcase(file_name, pattern) for pattern in _FILES)


def without_bookkeeping(entries: Entries, file_name: str) -> Entries:
    """`entries` are those of one file, or of one folder of shards."""
    left_out = set(_left_out_of(entries, file_name))
    lengths = {len(prefix) for prefix in left_out}
    return {
        name: value
        for name, value in entries.items()
        if not any(name[:length] in left_out for length in lengths)
    }


def _left_out_of(entries: Entries, file_name: str) -> Iterator[Name]:
    """Yields names that do not count, together with all that is below them."""
    keys = {name[0] for name in entries if name}
    if file_name == STATE_FILE:
        yield from ((key,) for key in _OF_STATE_FILE)
    elif file_name == TRAINER_STATE_FILE:
        yield from ((key,) for key in keys - {"global_step"})
    elif file_name == "distinit_trainer_state.pt":
        metrics = (name for name in entries if name[:2] == ("merged_attributes", "_metrics"))
        yield from (name for name in metrics if "step_time" in name)
    elif "pytorch-lightning_version" in keys:
        yield from ((key,) for key in _OF_LIGHTNING)
        yield from ((LIGHTNING_KEY, key) for key in _OF_LIGHTNING_ADDITIONS)
        callbacks = (name for name in entries if name[0] == "callbacks" and len(name) > 2)
        yield from (name[:2] for name in callbacks if name[2] in _CALLBACK_KEYS)
    elif "objects" in keys:
        # `distinit.torch.Checkpoints` has saved this state.
        yield ("generators",)
    elif ("__metadata__", "distinit-train") in entries:
        yield ("__metadata__", "checksum")
    else:
        # Other programs put notes into a safetensors file, such as the name of their framework.
        yield ("__metadata__",)
