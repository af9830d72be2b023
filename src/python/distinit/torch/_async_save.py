"""Keeps the collectives of `torch.distributed.checkpoint.async_save` apart from training's.

A save makes its collectives on a background thread, while training goes on in the same group. Each
rank would interleave the two threads' calls in another order. The back end cannot keep all threads
apart, since a call from one rank's thread may rightly meet one from another rank's main thread.
PyTorch has no hook here, and a script has often imported `async_save` before the back end starts,
so the private class that owns the thread is wrapped.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed

from distinit import _imports
from distinit._patching import require_attributes, wrap

_MODULE = "torch.distributed.checkpoint._async_thread_executor"


@functools.cache
def separate_saves_on(backend_type: type) -> None:
    """Does not import PyTorch's checkpoint package, which is slow."""
    patch = functools.partial(_wrap_executor, backend_type)
    if _MODULE in sys.modules:
        patch(sys.modules[_MODULE])
    else:
        _imports.after_import({_MODULE: patch})


def _wrap_executor(backend_type: Any, module: Any) -> None:
    def execute_save(
        stock: Callable[..., Any], executor: Any, *arguments: Any, **options: Any
    ) -> Any:
        group = options.get("process_group") or torch.distributed.group.WORLD
        if group is not None and not options.get("no_dist"):
            backend = group._get_backend(torch.device("cpu"))
            if isinstance(backend, backend_type):
                # Each save has a new pool of one thread, so this runs there before the save.
                executor._executor.submit(backend.use_on_this_thread, backend.duplicate())
        return stock(executor, *arguments, **options)

    require_attributes(module, "_ThreadBasedAsyncCheckpointExecutor")
    wrap(module._ThreadBasedAsyncCheckpointExecutor, "execute_save", execute_save)
