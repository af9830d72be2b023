"""Observes the random generators outside PyTorch's operators, to explain an origin."""

import random
import sys
import traceback
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from distinit_tracer.record import log
from distinit_tracer.record.patches import around

# The user's lines that made a generator without a seed, directly or through a library.
_unseeded: set[log.Site] = set()


def _note_unseeded() -> None:
    # A generator that a library makes while it is being imported is not the user's.
    _unseeded.add(log.users_site(within="_find_and_load"))


def watch_random() -> None:
    @around(random.Random, "seed")
    def seed_and_note(
        seed: Callable[..., None], generator: random.Random, a: Any = None, version: int = 2
    ) -> None:
        # tempfile makes a generator without a seed, but only to name files.
        modules = (
            frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
        )
        if a is None and "tempfile" not in modules:
            _note_unseeded()
        seed(generator, a, version)


def watch_numpy(numpy_random: ModuleType) -> None:
    # NumPy calls this function for the entropy of a generator that has no seed.
    @around(numpy_random.bit_generator, "randbits")
    def draw_and_note(draw: Callable[[int], int], bits: int) -> int:
        _note_unseeded()
        return draw(bits)


def facts() -> dict[str, Any]:
    """A digest of each global generator's state, and the lines that made unseeded generators."""
    states = {"random": random.getstate(), "torch": torch.initial_seed()}
    if numpy_random := sys.modules.get("numpy.random"):
        # Item 1 of NumPy's state is the Mersenne twister's words.
        states["numpy"] = numpy_random.get_state()[1].tolist()
    return {
        "generators": {name: zlib.crc32(repr(state).encode()) for name, state in states.items()},
        "unseeded": sorted(filter(None, _unseeded)),
    }
