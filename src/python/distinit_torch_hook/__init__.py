"""Lets `torch.distributed.init_process_group("distinit")` find its ranks under mpirun.

PyTorch looks for torchrun's variables before it loads a back end, so that call must be wrapped.
Every `import torch` runs `install`, which therefore imports nothing of distinit.
"""

import functools
import inspect
from typing import Any


def install() -> None:
    """Wraps `init_process_group` once. Calls for other back ends pass through unchanged."""
    import torch.distributed

    start = getattr(torch.distributed, "init_process_group", None)
    if start is None or hasattr(start, "without_distinit"):
        return

    @functools.wraps(start)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        backend = args[0] if args else kwargs.get("backend")
        if "distinit" not in str(backend).lower():
            return start(*args, **kwargs)
        from distinit.torch import _process_group

        return _process_group.start_on_backend(
            start, inspect.signature(start).bind(*args, **kwargs)
        )

    vars(init_process_group)["without_distinit"] = start
    torch.distributed.init_process_group = init_process_group
