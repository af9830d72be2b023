"""Finds and reseeds the random generators that a data set, sampler or layer holds itself.

Such a generator advances with the samples that one rank or worker has handled, so its numbers would
depend on the layout. PyTorch has no list of them, so they are searched for. A generator's seed
follows from its path, so a change to the search changes the bits of released programs.
"""

import contextlib
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from distinit._random import RandomStream

# A longer container probably holds the samples themselves, and is searched with less effort.
_LONGEST_CONTAINER = 256
# The standard library's folder, and distinit's.
_LIBRARY_FOLDERS = (str(Path(random.__file__).parent), str(Path(__file__).parents[1]))
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")


def generators_in(owner: object) -> dict[str, Any]:
    """Returns the generators that `owner` can reach, by their paths.

    The search is breadth-first, through attributes, containers, closures and the globals that
    functions name.
    """
    # The objects are kept, so that no id is used twice.
    found, seen = {}, {id(owner): owner}
    waiting: deque[tuple[str, Any]] = deque([("", owner)])
    # These are searched last, so that a generator with another path is found by that one.
    long_containers: deque[tuple[str, Any]] = deque()
    while waiting or long_containers:
        if waiting:
            path, value = waiting.popleft()
            if _is_generator(value):
                found[path] = value
                continue
            if isinstance(value, (dict, list, tuple)) and len(value) > _LONGEST_CONTAINER:
                long_containers.append((path, value))
                continue
            parts = _parts_of(value)
        else:
            path, value = long_containers.popleft()
            parts = _active_items_of(value)
        for name, part in parts:
            is_plain = isinstance(part, (int, float, str, bytes, torch.Tensor))
            if not is_plain and id(part) not in seen:
                seen[id(part)] = part
                waiting.append((f"{path}/{name}", part))
    return found


def generators_of_layers(
    layers: Mapping[str, torch.nn.Module], attribute_types: set[type]
) -> dict[str, Any]:
    """Returns the generators that are attributes of layers, given the types of all attributes."""
    kinds = _generator_types()
    if not any(issubclass(kind, kinds) for kind in attribute_types):
        return {}
    return {
        f"{path}/{name}": value
        for path, layer in layers.items()
        for name, value in vars(layer).items()
        if _is_generator(value)
    }


@contextlib.contextmanager
def kept(generators: dict[str, Any]) -> Iterator[None]:
    """Restores the generators when the block ends, since other code may draw from them too."""
    with contextlib.ExitStack() as undo:
        for generator in generators.values():
            if isinstance(generator, torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
            elif hasattr(generator, "bit_generator"):
                source = generator.bit_generator
                undo.callback(setattr, source, "state", source.state)
            else:
                undo.callback(generator.set_state, generator.get_state(legacy=False))
        yield


def reseed(generators: dict[str, Any], stream: RandomStream) -> None:
    """Gives each generator a seed that follows from `stream` and from the generator's path."""
    base = stream.bits()
    for path, generator in generators.items():
        seed = RandomStream(base, ascii(path)).bits()
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, random.Random):
            generator.seed(seed)
        elif hasattr(generator, "bit_generator"):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(divmod(seed, 2**32))


def _is_generator(value: object) -> bool:
    return isinstance(value, _generator_types()) and not isinstance(value, random.SystemRandom)


def _generator_types() -> tuple[type, ...]:
    kinds = [torch.Generator, random.Random]
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += [numpy_random.Generator, numpy_random.RandomState]
    return tuple(kinds)


def _active_items_of(container: Any) -> Iterator[tuple[object, object]]:
    """The generators, data sets and transforms in a container, as in a long `ConcatDataset`."""
    items = dict.values(container) if isinstance(container, dict) else container
    active = (*_generator_types(), torch.utils.data.Dataset, Callable)
    # A list of samples has few types, and none of these, so one quick pass rules it out.
    if any(issubclass(kind, active) for kind in set(map(type, items))):
        yield from (part for part in _parts_of(container) if isinstance(part[1], active))


def _parts_of(value: Any) -> Iterator[tuple[object, object]]:
    """Yields the name and the value of everything that `value` refers to directly."""
    if isinstance(value, (dict, list, tuple)):
        for index, key in enumerate(value):
            part = dict.get(value, key) if isinstance(value, dict) else key
            yield key if isinstance(key, str) else index, part
    elif isinstance(value, functools.partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, FunctionType):
        yield from ((name, value.__globals__.get(name)) for name in _names_in(value.__code__))
        yield "defaults", value.__defaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
    elif isinstance(value, (MethodType, BuiltinMethodType)):
        yield from ((name, getattr(value, name, None)) for name in ("__self__", "__func__"))
    elif isinstance(value, ModuleType):
        yield from list(vars(value).items()) if _is_users(value) else ()
    elif isinstance(value, type):
        for kind in value.__mro__:
            yield from (
                list(vars(kind).items()) if _is_users(sys.modules.get(kind.__module__)) else ()
            )
    elif isinstance(value, (staticmethod, classmethod)):
        yield "__func__", value.__func__
    else:
        yield from list(getattr(value, "__dict__", {}).items())
        yield "__class__", type(value)
        yield from ((name, getattr(type(value), name, None)) for name in _METHODS)


def _is_users(module: ModuleType | None) -> bool:
    """Whether a module is the user's own. Searching whole libraries would take too long."""
    file = str(getattr(module, "__dict__", {}).get("__file__") or "")
    is_library = not file or "-packages" in file or file.startswith(_LIBRARY_FOLDERS)
    return not is_library or getattr(module, "__name__", "") == "__main__"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
