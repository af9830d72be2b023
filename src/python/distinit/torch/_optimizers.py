"""Keeps an optimizer from applying gradients that were not summed."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distinit import _core, _log
from distinit._audit import fingerprint
from distinit._core import Context
from distinit._errors import bad_input

_REMEDY = "run the loop over leaves() to its end: do not break out of it or zip it"


class Watch:
    """Where the sums of one module stand."""

    def __init__(self, dist: Context) -> None:
        self.dist = dist
        self.open_step: int | None = None
        self.has_new_sum = False
        self._has_warned = False

    def begin(self, step: int) -> None:
        skipped, self.open_step = self.open_step, step
        if skipped not in (None, step) and not self._has_warned:
            self._has_warned = True
            _log.warn(f"the gradients of step {skipped} were never summed; {_REMEDY}")

    def end(self) -> None:
        self.open_step = None
        self.has_new_sum = True


# By module, since a loop that was left early outlives its GradientSum.
_watches: weakref.WeakKeyDictionary[torch.nn.Module, Watch] = weakref.WeakKeyDictionary()


def watch(dist: Context, module: torch.nn.Module) -> Watch:
    _hook_all_optimizers()
    return _watches.setdefault(module, Watch(dist))


@functools.cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    held = {id(tensor): tensor for group in optimizer.param_groups for tensor in group["params"]}
    outside = dict(held)
    dist = None
    for module, state in list(_watches.items()):
        shared = [id(tensor) for tensor in module.parameters() if id(tensor) in held]
        if not shared:
            continue
        if state.open_step is not None:
            raise bad_input(
                f"{type(optimizer).__name__}.step() was called before the gradients of step"
                f" {state.open_step} were summed; {_REMEDY}, and step after it"
            )
        if state.has_new_sum:
            state.has_new_sum, dist = False, state.dist
        for key in shared:
            outside.pop(key, None)
    if dist is not None and outside:
        _require_same_gradients(dist, list(outside.values()))


def _require_same_gradients(dist: Context, tensors: list[torch.Tensor]) -> None:
    """Of parameters outside the module, which the program may have summed itself."""
    if dist.size == 1:
        return
    with_gradients = [tensor for tensor in tensors if tensor.grad is not None]
    shapes = ", ".join(str(list(tensor.shape)) for tensor in with_gradients[:4])
    value = fingerprint([tensor.grad for tensor in with_gradients])
    _core.require_same_value(
        dist,
        f"gradients of shapes {shapes} with fingerprint {value}" if shapes else "no such gradient",
        "optimizer.step",
        "the optimizer has parameters outside the GradientSum's module, and their gradients differ"
        " between ranks; make them part of the module, for example with torch.nn.ModuleList",
    )


@functools.cache
def let_scalers_start_without_a_loss() -> None:
    """A GradScaler starts when it first scales a loss, which a rank without leaves never has."""
    for name in ("step", "unscale_"):
        setattr(torch.amp.GradScaler, name, _after_scaling(getattr(torch.amp.GradScaler, name)))


def _after_scaling(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        place = optimizer.param_groups[0]["params"][0].device
        scaler.scale(torch.zeros((), device=place))
        return method(scaler, optimizer, *arguments, **options)

    return wrapper
