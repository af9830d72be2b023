"""Helpers with which the tracer wraps other packages' functions, once the script imports them."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from distinit_tracer.record import imports


def when_imported(name: str, attach: imports.Hook) -> None:
    """Calls `attach` with the module `name`: now, or else once the script has imported it."""
    if name in sys.modules:
        attach(sys.modules[name])
    else:
        imports.after_import({name: attach})


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that puts its function in the place of the function `owner.name`.

    The decorated function receives the original function, followed by the caller's arguments.
    """

    def install(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        setattr(owner, name, wrapped)
        return wrapper

    return install
