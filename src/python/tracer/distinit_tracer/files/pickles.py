"""Reads a pickle without importing or calling anything that it names."""

import pickle
from typing import IO, Any

from distinit_tracer.files.values import Object

PERSISTENT_ID = "a persistent id"


class Placeholder(Object):
    """A pickle gets a subclass of this for each class or function. It only records its uses."""

    name = ""

    def __new__(cls, /, *arguments: Any, **named: Any) -> "Placeholder":
        # A pickle often calls only __new__, so the work is done here.
        self = super().__new__(cls)
        Object.__init__(self, cls.name, list(arguments), named)
        return self

    def __init__(self, /, *arguments: Any, **named: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "Placeholder":
        return type(self)(self, *arguments, is_called=True)

    def __setstate__(self, state: Any) -> None:
        self.states.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)


class Pickle(pickle.Unpickler):
    """`value` is what the next pickle in `file` holds, and `objects` are all of its objects."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.objects: list[Object] = []
        self._classes: dict[str, type] = {}
        self.value = self.load()

    def find_class(self, module: str, name: str) -> type:
        def make(cls: type[Placeholder], /, *arguments: Any, **named: Any) -> Placeholder:
            self.objects.append(made := Placeholder.__new__(cls, *arguments, **named))
            return made

        # Pickles before protocol 3 have Python 2's name for this module.
        name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if name not in self._classes:
            self._classes[name] = type(
                "Placeholder", (Placeholder,), {"name": name, "__new__": make}
            )
        return self._classes[name]

    def persistent_load(self, identifier: Any) -> Any:
        self.objects.append(reference := Object(PERSISTENT_ID, [identifier]))
        return reference


def name_of(value: Any) -> str:
    """The name of a class or function that a pickle mentions. It is empty for any other value."""
    return value.name if isinstance(value, type) and issubclass(value, Placeholder) else ""
