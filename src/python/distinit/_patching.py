"""For the adapters, which must step into a framework's loop.

They replace private names, which any release of a framework may change. A name that is gone is an
error, since the adapter would otherwise stop acting without a word.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from distinit._errors import bad_input

_TESTED_VERSIONS = (
    "torch 2.16, transformers 5.27, accelerate 1.16, lightning 2.6 and torchmetrics 1.9"
)


def require_attributes(owner: object, *names: str) -> None:
    """Does not evaluate a property."""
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
    """Gives an object's attributes other values for a while. These also hide its methods."""
    require_attributes(owner, *attributes)
    fields = vars(owner)
    before = {name: fields[name] for name in attributes if name in fields}
    fields.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            fields.pop(name, None)
        fields.update(before)
