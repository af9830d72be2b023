"""Makes sure that an optimizer's update does not depend on where the shards end.

That is true if it treats each element by itself, with the same rounding at any position. It is not
for one that uses norms or blocks, nor for a kernel that rounds a vector's tail differently. So the
optimizer is tried: a copy of it updates a matrix, and another copy updates that matrix's rows as
separate tensors.
"""

import collections
import copy
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor

from distinit import _core, _shards, _strict
from distinit._audit import fingerprint
from distinit._core import Group
from distinit.torch._rank import all_generators_kept

# A row is just shorter than the widest vector loop of a CPU. The matrix is larger than the size
# from which optimizers keep their state in quantized blocks.
_ROWS, _COLUMNS = 160, 31
_STEPS = 3

# For each optimizer, the cases that have been tried.
_tried: weakref.WeakKeyDictionary[Any, set[tuple[object, ...]]] = weakref.WeakKeyDictionary()
# The copy that is being tried, if any.
_running_trials: list[Any] = []


class _Delegation(BaseException):
    """The copy has called another optimizer, which holds the real parameters."""


def is_trial(optimizer: torch.optim.Optimizer) -> bool:
    """Call this before every optimizer's step. During a trial, it stops any other optimizer."""
    if _running_trials and optimizer is not _running_trials[-1]:
        raise _Delegation
    return bool(_running_trials)


def make_safe(group: Group, optimizer: torch.optim.Optimizer) -> None:
    """Turns off a fused kernel that would see the boundaries, or refuses. Does not communicate."""
    tried = _tried.setdefault(optimizer, set())
    for index, settings in enumerate(optimizer.param_groups):
        sharded = filter(_shards.is_sharded, settings["params"])
        for dtype, device in {(item.dtype, item.device) for item in sharded if item.requires_grad}:
            if (index, dtype, device, settings.get("fused"), settings.get("foreach")) in tried:
                continue
            with all_generators_kept(_core.context_of(group)):
                problem = _problem_with(optimizer, settings, dtype, device)
                # A GradScaler has left the unscaling to a fused kernel, which must then run.
                if problem and settings.get("fused") and hasattr(optimizer, "found_inf"):
                    problem += " with fused=True"
                elif problem and settings.get("fused"):
                    settings["fused"] = False
                    problem = _problem_with(optimizer, settings, dtype, device)
            if problem:
                _strict.refuse(
                    group,
                    f"{type(optimizer).__name__} {problem}, so a model that FSDP2 has sharded would"
                    " depend on the number of ranks. Use an optimizer that treats each element by"
                    " itself, such as AdamW or SGD, or leave the model unsharded",
                )
            tried.add((index, dtype, device, settings.get("fused"), settings.get("foreach")))


def _problem_with(
    optimizer: Any, settings: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> str:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1 + _STEPS, _ROWS, _COLUMNS, generator=generator, device="cpu")
    values = values.to(device, dtype)
    try:
        whole, in_rows = (_update(optimizer, settings, values, rows) for rows in (_ROWS, 1))
    except _Delegation:
        # That optimizer is tried at its own step.
        return ""
    except Exception as error:
        return f"could not be tried on a small matrix ({type(error).__name__}: {error})"
    if whole == fingerprint(values[0]):
        return "could not be tried on a small matrix, which it did not update"
    return (
        "" if whole == in_rows else f"gives other bits for a {dtype} matrix that is cut into rows"
    )


def _update(optimizer: Any, settings: dict[str, Any], values: Tensor, rows: int) -> str:
    """`values` are the weights and then each step's gradients. Returns the result's fingerprint."""
    parameters = [torch.nn.Parameter(part.clone()) for part in values[0].split(rows)]
    trial = object.__new__(type(optimizer))
    # A script's hooks must not see the trial, and a scheduler has bound `step` to the original.
    vars(trial).update(
        (name, collections.OrderedDict() if name.endswith("_hooks") else value)
        for name, value in vars(optimizer).items()
        if name not in ("step", "grad_scale", "found_inf")
    )
    own_settings = {name: value for name, value in settings.items() if name != "params"}
    # A warm-up may begin with a rate of 0.
    trial.param_groups = [{**copy.deepcopy(own_settings), "params": parameters, "lr": 0.3}]
    trial.state = collections.defaultdict(dict)
    # PyTorch has wrapped `step` to call the global hooks, to which a trial is no training step.
    step = inspect.unwrap(type(trial).step, stop=lambda method: not hasattr(method, "hooked"))
    _running_trials.append(trial)
    try:
        for gradients in values[1:]:
            for parameter, gradient in zip(parameters, gradients.split(rows), strict=True):
                parameter.grad = gradient.clone()
            step(trial)
    finally:
        _running_trials.pop()
    return fingerprint(torch.cat(parameters))
