"""Helpers for changing another package: `replaced` for a block, and `wrap` for good.

Both often name private attributes, which any release of that package may remove. A missing name is
an error, since the patch would otherwise have no effect and nobody would notice. The architecture
page lists what is patched, and why.
"""

import contextlib
import functools
import importlib.metadata
import re
from collections.abc import Callable, Iterator
from typing import Any

from distinit._errors import bad_input

_TESTED_VERSIONS = (
    "torch 2.16, transformers 5.27, accelerate 1.16, trl 1.21, lightning 2.6 and torchmetrics 1.9"
)


def require_version(package: str, first: tuple[int, int], end: tuple[int, int]) -> None:
    """Raises unless the installed release is `first` or a later one before `end`.

    The extra of distinit that has the package's name installs such a release.
    """
    remedy = f"run pip install 'distinit[{package}]'"
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        message = f"distinit.{package} needs the package {package}; {remedy}"
        raise ModuleNotFoundError(message, name=package) from None
    if not first <= tuple(map(int, re.findall(r"[0-9]+", version)[:2])) < end:
        wanted = "{}>={}.{},<{}.{}".format(package, *first, *end)
        raise ImportError(
            f"distinit.{package} needs {wanted}, and {version} is installed; {remedy}", name=package
        )


def require_attributes(owner: object, *names: str) -> None:
    """Raises if `owner` lacks one of the attributes. It does not evaluate a property."""
    for name in names:
        if name in vars(owner) or hasattr(type(owner), name) or hasattr(owner, name):
            continue
        title = getattr(owner, "__name__", type(owner).__name__)
        raise bad_input(
            f"{title} has no {name!r} in the installed version of its package, and distinit cannot"
            f" work without it; install a version that distinit was tested with: {_TESTED_VERSIONS}"
        )


@contextlib.contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Gives attributes of an object, module or class other values until the block ends.

    An object's dictionary is written directly, which bypasses any `__setattr__` that it has. A
    class must define the attributes itself, and not inherit them.
    """
    require_attributes(owner, *attributes)
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    _set_all(owner, attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            vars(owner).pop(name, None)
        _set_all(owner, before)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes each later call of a class's method a call of `wrapper(original, *arguments)`.

    This lasts until the process ends, so use `replaced` wherever a block can hold the calls.
    """
    require_attributes(owner, name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, method)


def _set_all(owner: object, attributes: dict[str, Any]) -> None:
    if isinstance(owner, type):
        for name, value in attributes.items():
            setattr(owner, name, value)
    else:
        vars(owner).update(attributes)
