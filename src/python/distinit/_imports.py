"""Runs a function once a module has been imported, without importing it."""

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


def after_import(hooks: Mapping[str, Hook], guard: Guard) -> None:
    """Calls each hook with its module, once that has been imported within `guard`."""
    sys.meta_path.insert(0, _Watcher(hooks, guard))


class _ThreadState(threading.local):
    is_searching = False
    open_imports = 0

    def __init__(self) -> None:
        self.finished: set[str] = set()


class _Watcher:
    """A finder that lets the others find, and wraps their loader."""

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
            loader: Any = _WatchedLoader(self, spec)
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


class _WatchedLoader:
    def __init__(self, watcher: _Watcher, spec: ModuleSpec) -> None:
        self._watcher = watcher
        self._spec = spec
        self._loader = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # The module's own code should see its real loader.
        module.__loader__ = self._spec.loader = self._loader
        self._watcher.execute(self._spec.name, self._loader, module)
