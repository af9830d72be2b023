"""For the adapters, which must step into a framework's loop."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Gives an object other attributes for a while. They also hide a subclass's methods."""
    fields = vars(owner)
    before = {name: fields[name] for name in attributes if name in fields}
    fields.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            fields.pop(name, None)
        fields.update(before)
