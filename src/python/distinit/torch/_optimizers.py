"""Keeps an optimizer from applying gradients that were not summed."""

import atexit
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distinit import _core, _log, _shards
from distinit._audit import fingerprint
from distinit._core import Group
from distinit._errors import Error, bad_input
from distinit._patching import wrap
from distinit.torch._sharding import optimizers, units

_LOOP_ADVICE = "run the loop over leaves() to its end: do not break out of it or zip it"
_MOST_SHAPES_SHOWN = 4


class StepTracker:
    """Knows where one module's step stands, and so whether an optimizer may update the module.

    An update after the sum is the normal case. One inside a micro-batch is allowed too, as in
    meta-learning, if the weights have their old values again when the micro-batch ends. Any other
    update during a step is an error, since the program has left its loop before the sum.
    """

    def __init__(self, group: Group) -> None:
        # The group of the GradientSum that ran last. A module may have several.
        self.group = group
        # The step that has begun, and whose gradients have not been summed yet.
        self.open_step: int | None = None
        # The ids of parameters outside the module whose gradients were compared since the last sum.
        self.compared: set[int] | None = None
        # The ids of the module's parameters at the last sum, unless it is sharded.
        self.replicated: frozenset[int] = frozenset()
        self._has_warned = False
        self.is_in_micro_batch = False
        self._running_loops: Sized | None = None
        # By id, each tensor that an optimizer has updated in the micro-batch, and its old hash.
        self._updated: dict[int, tuple[torch.Tensor, str]] = {}

    def begin_step(self, group: Group, step: int, running_loops: Sized | None = None) -> None:
        """`running_loops` holds the user's loops over the step. An adapter has none to pass."""
        # If the program has left its last loop early, that micro-batch has not been checked yet.
        self.end_micro_batch()
        self.group, self._running_loops = group, running_loops
        skipped, self.open_step = self.open_step, step
        if skipped not in (None, step) and not self._has_warned:
            self._has_warned = True
            _log.warn(f"the gradients of step {skipped} were never summed; {_LOOP_ADVICE}")

    def end_micro_batch(self) -> None:
        self.is_in_micro_batch = False
        if not self._updated:
            return
        _with_unchecked_updates.discard(self)
        updated, self._updated = self._updated, {}
        if any(fingerprint(tensor) != before for tensor, before in updated.values()):
            raise bad_input(
                f"an optimizer changed the weights inside a micro-batch of step {self.open_step};"
                f" put them back before the micro-batch ends, or step afterwards and"
                f" {_LOOP_ADVICE}"
            )

    def end_step(self, replicated: frozenset[int]) -> None:
        self.open_step, self.compared, self.replicated = None, set(), replicated

    def before_update(self, optimizer: torch.optim.Optimizer, tensors: list[torch.Tensor]) -> None:
        """`tensors` are the module's parameters that `optimizer` is about to update."""
        if self.open_step is None:
            return
        has_left_loop = self._running_loops is not None and len(self._running_loops) == 0
        # Other ranks read a shard while a micro-batch runs, so that may not be updated there.
        if has_left_loop or not self.is_in_micro_batch or any(map(_shards.is_sharded, tensors)):
            raise bad_input(
                f"{type(optimizer).__name__}.step() was called before the gradients of step"
                f" {self.open_step} were summed; {_LOOP_ADVICE}"
            )
        _with_unchecked_updates.add(self)
        for tensor in tensors:
            if id(tensor) not in self._updated:
                self._updated[id(tensor)] = tensor, fingerprint(tensor)


# The trackers belong to the modules, since an unfinished step may outlive its GradientSum.
_trackers: weakref.WeakKeyDictionary[torch.nn.Module, StepTracker] = weakref.WeakKeyDictionary()
# These trackers stay alive until their updates are checked, even if their modules do not.
_with_unchecked_updates: set[StepTracker] = set()


def tracker_of(group: Group, module: torch.nn.Module) -> StepTracker:
    _hook_all_optimizers()
    return _trackers.setdefault(module, StepTracker(group))


@functools.cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    atexit.register(_check_at_exit, os.getpid())


def _check_at_exit(rank_pid: int) -> None:
    """Fails the job if its last loop was left early, since no later step will notice that."""
    has_failed_already = hasattr(sys, "last_value")  # An uncaught exception sets this.
    if has_failed_already or os.getpid() != rank_pid:
        return
    try:
        for tracker in list(_with_unchecked_updates):
            tracker.end_micro_batch()
    except Error as error:
        try:
            sys.excepthook(Error, error, None)
        finally:
            # Python ignores what an exit handler raises, even SystemExit, and keeps the status 0.
            os._exit(1)


def _before_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    """Every optimizer calls this before it changes a weight."""
    if optimizers.is_trial(optimizer):
        return
    parameters = list(
        itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)
    )
    trackers = list(_trackers.values())
    # The usual case needs no walk through the modules.
    if all(tracker.open_step is None for tracker in trackers) and any(
        tracker.replicated.issuperset(map(id, parameters)) for tracker in trackers
    ):
        _refuse_sparse_adam(optimizer, parameters)
        return
    held = {id(tensor): tensor for tensor in parameters}
    outside = dict(held)  # The optimizer's parameters that belong to no tracked module.
    summed = None  # The tracker of one of the optimizer's modules whose step has ended.
    has_shards = any(map(_shards.is_sharded, held.values()))
    for module, tracker in list(_trackers.items()):
        if has_shards and tracker.open_step is None:
            units.reshard(module)
        if shared := [tensor for tensor in module.parameters() if id(tensor) in held]:
            tracker.before_update(optimizer, shared)
            _refuse_sparse_adam(optimizer, shared)
            if has_shards:
                optimizers.make_safe(tracker.group, optimizer)
            summed = tracker if tracker.open_step is None else summed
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
    """Compares the gradients of parameters outside the module, which distinit has not summed."""
    if group.size == 1:
        return
    with_gradients = [tensor for tensor in tensors if tensor.grad is not None]
    shapes = ", ".join(str(list(tensor.shape)) for tensor in with_gradients[:_MOST_SHAPES_SHOWN])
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
    """Lets a GradScaler work on a rank without a micro-batch, where it never scales a loss."""

    def scale_first(
        method: Callable[..., Any], scaler: Any, optimizer: Any, *rest: Any, **options: Any
    ) -> Any:
        scaler.scale(torch.zeros((), device=optimizer.param_groups[0]["params"][0].device))
        return method(scaler, optimizer, *rest, **options)

    for name in ("step", "unscale_"):
        wrap(torch.amp.GradScaler, name, scale_first)
