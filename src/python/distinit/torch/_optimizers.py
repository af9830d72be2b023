"""Keeps an optimizer from applying gradients that were not summed."""

import dis
import functools
import inspect
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distinit import _core, _log
from distinit._audit import fingerprint
from distinit._core import Group
from distinit._errors import bad_input

_REMEDY = "run the loop over leaves() to its end: do not break out of it or zip it"

# A frame's id, its code, and the instruction at which its `for` loop took an item.
Loop = tuple[int, CodeType, int]


def loop_of(frame: FrameType) -> Loop:
    """It does not hold the frame itself, which would keep the loop from being closed."""
    return id(frame), frame.f_code, frame.f_lasti


class StepTracker:
    """Tracks whether one module's gradients have been summed."""

    def __init__(self, group: Group) -> None:
        # That of the GradientSum that ran last, since a module may have several.
        self.group = group
        self.open_step: int | None = None
        # The parameters outside the module whose gradients were compared since the last sum.
        self.compared: set[int] | None = None
        self._has_warned = False
        self._is_in_leaf = False
        self._loop: Loop | None = None
        self._updated: dict[int, tuple[torch.Tensor, str]] = {}

    def begin(self, group: Group, step: int) -> None:
        self.group = group
        skipped, self.open_step = self.open_step, step
        self.forget_leaf()
        if skipped not in (None, step) and not self._has_warned:
            self._has_warned = True
            _log.warn(f"the gradients of step {skipped} were never summed; {_REMEDY}")

    def begin_leaf(self, loop: Loop | None) -> None:
        """Without a `loop`, the caller will say when the leaf ends or is left."""
        self._is_in_leaf, self._loop = True, loop

    def end_leaf(self) -> None:
        updated = self._updated
        self.forget_leaf()
        if any(fingerprint(tensor) != before for tensor, before in updated.values()):
            raise bad_input(
                f"an optimizer changed the weights inside a leaf of step {self.open_step};"
                " step after the loop, or put the weights back before the leaf ends"
            )

    def forget_leaf(self) -> None:
        self._is_in_leaf, self._loop, self._updated = False, None, {}

    def end(self) -> None:
        self.open_step, self.compared = None, set()

    def before_update(self, optimizer: torch.optim.Optimizer, tensors: list[torch.Tensor]) -> None:
        """A leaf may take steps of its own and undo them, as in meta-learning."""
        if self.open_step is None:
            return
        if not self._is_in_leaf or (self._loop and not _is_in_body(*self._loop)):
            raise bad_input(
                f"{type(optimizer).__name__}.step() was called before the gradients of step"
                f" {self.open_step} were summed; {_REMEDY}"
            )
        for tensor in tensors:
            if id(tensor) not in self._updated:
                self._updated[id(tensor)] = tensor, fingerprint(tensor)


def _is_in_body(frame_id: int, code: CodeType, start: int) -> bool:
    """Whether that frame is still inside the `for` loop that took an item at instruction `start`.

    A generator that a variable holds is not told when its loop is left.
    """
    loop = [item for item in dis.get_instructions(code) if item.offset <= start][-1]
    return loop.opname == "FOR_ITER" and any(
        id(frame) == frame_id and frame.f_code is code and start <= frame.f_lasti < loop.argval
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


# By module, since a loop that was left early outlives its GradientSum.
_trackers: weakref.WeakKeyDictionary[torch.nn.Module, StepTracker] = weakref.WeakKeyDictionary()


def tracker_of(group: Group, module: torch.nn.Module) -> StepTracker:
    _hook_all_optimizers()
    return _trackers.setdefault(module, StepTracker(group))


@functools.cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    held = {id(tensor): tensor for group in optimizer.param_groups for tensor in group["params"]}
    outside = dict(held)
    summed = None
    for module, state in list(_trackers.items()):
        if shared := [tensor for tensor in module.parameters() if id(tensor) in held]:
            state.before_update(optimizer, shared)
            _refuse_sparse_adam(optimizer, shared)
            summed = state if state.open_step is None else summed
        for tensor in shared:
            outside.pop(id(tensor), None)
    if summed is None or summed.compared is None:
        return
    if unchecked := [tensor for key, tensor in outside.items() if key not in summed.compared]:
        summed.compared.update(outside)
        _require_same_gradients(summed.group, unchecked)


def _refuse_sparse_adam(optimizer: torch.optim.Optimizer, summed: list[torch.Tensor]) -> None:
    """PyTorch's own error would puzzle a user whose embedding does have sparse gradients."""
    if isinstance(optimizer, torch.optim.SparseAdam) and any(
        tensor.grad is not None and not tensor.grad.is_sparse for tensor in summed
    ):
        raise bad_input(
            "SparseAdam is not supported: it needs sparse gradients, and distinit's sum makes them"
            " dense. Use Adam, and make the embedding with sparse=False"
        )


def _require_same_gradients(group: Group, tensors: list[torch.Tensor]) -> None:
    """Of parameters outside the module, which the program may have summed itself."""
    if group.size == 1:
        return
    with_gradients = [tensor for tensor in tensors if tensor.grad is not None]
    shapes = ", ".join(str(list(tensor.shape)) for tensor in with_gradients[:4])
    value = fingerprint([tensor.grad for tensor in with_gradients])
    _core.require_same_value(
        group,
        f"gradients of shapes {shapes} with fingerprint {value}" if shapes else "no such gradient",
        "optimizer.step",
        "the optimizer has parameters outside the GradientSum's module, and their gradients differ"
        " between ranks; make them part of the module, for example with torch.nn.ModuleList."
        " If they should differ, give them an optimizer of their own",
    )


@functools.cache
def initialize_scalers_without_a_loss() -> None:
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
