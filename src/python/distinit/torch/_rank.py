"""This rank's device, and the seeding of the global random generators for each micro-batch."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distinit import _core, _log
from distinit._core import Context
from distinit._errors import bad_input
from distinit._frameworks import generators_kept
from distinit._random import RandomStream

# Where the CPU generator's `get_state()` holds the Mersenne twister's 624 words, of 8 bytes each.
# PyTorch keeps this layout stable, since checkpoints store it.
_TWISTER_WORDS = slice(24, 24 + 624 * 8)
_STATE_BYTES = 5056


def device(dist: Context) -> torch.device:
    """This rank's first GPU if it has one that PyTorch can use, else the CPU."""
    if dist.gpus and torch.cuda.is_available():
        return torch.device("cuda", dist.gpus[0].ordinal)
    return torch.device("cpu")


def seed_leaf(dist: Context, step: int, leaf: int, *, stream: str | None = None) -> None:
    """Fixes the next draws of PyTorch, `random` and NumPy by the master seed, `step` and `leaf`.

    A leaf that was just seeded is an error, since it would repeat its draws. So if a step has
    several passes, give each a `stream`.
    """
    seed_generators(dist, step, leaf, stream or "")
    # The library holds the step in an int64, and `leaf + 1` in an int.
    if stream is None and step < 2**63 and leaf < 2**31 - 1:
        with _log.warnings_deferred():
            _core.note_seeding(dist, step, leaf)


def seed_generators(dist: Context, step: int, leaf: int, stream: str) -> None:
    suffix = f"/{stream}" if stream else ""
    streams = (RandomStream(dist, kind + suffix) for kind in ("python", "torch"))
    seed_all_generators(dist, *(origin.for_leaf(step, leaf) for origin in streams))


def seed_all_generators(
    dist: Context, stream: RandomStream, torch_stream: RandomStream | None = None
) -> None:
    load_numpy_generator()
    seed_python_generators(stream)
    seed = seed_cpu_generator(torch_stream or stream)
    for ordinal in _usable_gpus(dist):
        with torch.cuda.device(ordinal):
            torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def all_generators_kept(dist: Context) -> Iterator[None]:
    """Restores all that `seed_generators` sets when the block ends, on the GPUs too."""
    load_numpy_generator()
    with generators_kept(), contextlib.ExitStack() as undo:
        for ordinal in _usable_gpus(dist):
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(ordinal), ordinal)
        yield


def generator_states(dist: Context) -> dict[str, Any]:
    """The states of the global generators, in types that a checkpoint can hold."""
    states = {"random": random.getstate(), "torch": torch.get_rng_state()}
    states["gpus"] = [torch.cuda.get_rng_state(ordinal) for ordinal in _usable_gpus(dist)]
    load_numpy_generator()
    if numpy_random := sys.modules.get("numpy.random"):
        kind, words, *rest = numpy_random.get_state()
        states["numpy"] = (kind, words.tolist(), *rest)
    return states


def set_generator_states(dist: Context, states: Mapping[str, Any]) -> None:
    random.setstate(states["random"])
    torch.set_rng_state(states["torch"])
    for state, ordinal in zip(states["gpus"], _usable_gpus(dist), strict=False):
        torch.cuda.set_rng_state(state, ordinal)
    load_numpy_generator()
    if "numpy" in states and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.set_state(states["numpy"])


def _usable_gpus(dist: Context) -> list[int]:
    return [gpu.ordinal for gpu in dist.gpus] if device(dist).type == "cuda" else []


def load_numpy_generator() -> None:
    """Imports `numpy.random` now. NumPy would import it at its first use, after the seeding."""
    if numpy := sys.modules.get("numpy"):
        _ = numpy.random


def seed_python_generators(stream: RandomStream) -> None:
    random.seed(stream.bits())
    words = divmod(stream.bits(), 2**32)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(words)


def seed_cpu_generator(stream: RandomStream) -> int:
    """Seeds PyTorch's CPU generator, and returns the value that `initial_seed()` now has."""
    seed = stream.bits()
    generator = torch.default_generator
    generator.manual_seed(seed)
    # `manual_seed` uses only 32 bits, so two of about 77,000 micro-batches would probably draw the
    # same numbers. The generator's whole state is filled instead.
    state = generator.get_state()
    if len(state) != _STATE_BYTES:
        raise bad_input(
            f"the CPU generator of PyTorch {torch.__version__} has a state of {len(state)} bytes,"
            f" and distinit can seed only one of {_STATE_BYTES}; upgrade distinit, or install"
            " PyTorch 2.16"
        )
    stream._stream.fill_words(state[_TWISTER_WORDS].view(torch.int64))
    generator.set_state(state)
    return seed
