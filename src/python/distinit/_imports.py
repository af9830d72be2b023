"""Runs a function once a module has been imported, without importing it.

The usual post-import hooks, such as wrapt's, lack two things that frameworks need. An import may
draw random numbers, so it runs inside a guard. And frameworks import each other, so the hooks wait
until the outermost import has ended.
"""

import importlib.util
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]
Guard = Callable[[], AbstractContextManager[None]]


def after_import(hooks: Mapping[str, Hook], guard: Guard = nullcontext) -> None:
    """Imports of the named modules will run within `guard`, and then call the module's hook."""
    sys.meta_path.insert(0, _Finder(hooks, guard))


class _ThreadState(threading.local):
    """One thread's imports of watched modules: how many are running, and which have ended."""

    is_searching = False
    open_imports = 0

    def __init__(self) -> None:
        self.finished: set[str] = set()


class _Finder:
    """An entry of `sys.meta_path`. It lets the other finders search, and wraps their loader."""

    def __init__(self, hooks: Mapping[str, Hook], guard: Guard) -> None:
        self._hooks = dict(hooks)
        self._guard = guard
        self._thread = _ThreadState()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks or self._thread.is_searching:
            return None
        self._thread.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._thread.is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(self, spec)
            spec.loader = loader
        return spec

    def execute(self, name: str, loader: Any, module: ModuleType) -> None:
        thread = self._thread
        thread.open_imports += 1
        try:
            with self._guard() if thread.open_imports == 1 else nullcontext():
                loader.exec_module(module)
            thread.finished.add(name)
        finally:
            thread.open_imports -= 1
            # Frameworks import each other, so one is complete only when the outermost import ends.
            if thread.open_imports == 0:
                self._run_hooks()

    def _run_hooks(self) -> None:
        finished, self._thread.finished = self._thread.finished, set()
        for name in [name for name in self._hooks if name in finished]:
            self._hooks.pop(name)(sys.modules[name])


class _Loader:
    """Acts as a module's real loader, but runs the module through `_Finder.execute`."""

    def __init__(self, finder: _Finder, spec: ModuleSpec) -> None:
        self._finder = finder
        self._spec = spec
        self._loader = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # The module's own code should see its real loader.
        module.__loader__ = self._spec.loader = self._loader
        self._finder.execute(self._spec.name, self._loader, module)
