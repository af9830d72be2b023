"""What a full trace knows of the random generators outside PyTorch's operators."""

import functools
import random
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from distinit_tracer.record import log

# The user's lines that made a generator without a seed, directly or through a library.
_unseeded: set[log.Site] = set()


def _note() -> None:
    # Not those that a library makes as it is imported, which any call may set off.
    _unseeded.add(log.users_site(within="_find_and_load"))


def watch_random() -> None:
    seed = random.Random.seed

    def seed_and_note(generator: random.Random, a: Any = None, version: int = 2) -> None:
        # tempfile makes one, which only names files.
        if a is None and sys._getframe(1).f_back.f_globals["__name__"] != "tempfile":  # type: ignore[union-attr]
            _note()
        seed(generator, a, version)

    random.Random.seed = seed_and_note  # type: ignore[method-assign,assignment]


def watch_numpy(numpy_random: ModuleType) -> None:
    entropy: Callable[[int], int] = numpy_random.bit_generator.randbits

    @functools.wraps(entropy)
    def draw_and_note(bits: int) -> int:
        _note()
        return entropy(bits)

    numpy_random.bit_generator.randbits = draw_and_note


def facts() -> dict[str, Any]:
    states = {"random": random.getstate(), "torch": torch.initial_seed()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state()[1].tolist()
    return {
        "generators": {name: zlib.crc32(repr(state).encode()) for name, state in states.items()},
        "unseeded": sorted(filter(None, _unseeded)),
    }
