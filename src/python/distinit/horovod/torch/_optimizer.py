"""Horovod's `DistributedOptimizer`, which reduces the gradients over all ranks before each step."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from distinit import _caller, _core
from distinit.horovod._basics import Average
from distinit.horovod._operations import Reduction
from distinit.horovod._process_sets import (
    ProcessSet,
    bad_value,
    context,
    global_process_set,
    negotiator_of,
)
from distinit.horovod.torch._buckets import Buckets
from distinit.horovod.torch._compression import Compression


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[torch.Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer of the same class and state, which reduces its gradients before a step.

    They travel during the backward pass, in buckets that change no bit, so `groups` has no effect.
    """
    context()
    reduction = Reduction.of_gradients(op, gradient_predivide_factor)
    _require_passes(backward_passes_per_step)
    if not (
        groups is None or isinstance(groups, list) or (isinstance(groups, int) and groups >= 0)
    ):
        raise bad_value(f"groups cannot be {groups!r}; pass a count, or lists of parameters")
    if isinstance(optimizer, _Distributed):
        raise bad_value("this optimizer is a DistributedOptimizer already; wrap it once")
    names = _names_of(optimizer, named_parameters)

    base = type(optimizer)
    wrapped: Any = object.__new__(type(base.__name__, (_Distributed, base), {}))
    vars(wrapped).update(vars(optimizer))
    # A learning-rate scheduler may have stored the base class's `step` on the instance.
    vars(wrapped).pop("step", None)
    if process_set.included() is not False and negotiator_of(process_set).group.size > 1:
        wrapped._buckets = Buckets(
            names, compression, backward_passes_per_step, reduction, sparse_as_dense, process_set
        )
        wrapped._buckets.follow(_parameters_of(wrapped))
    wrapped.backward_passes_per_step = backward_passes_per_step
    return wrapped


class _Distributed(torch.optim.Optimizer):
    """A mixin that `DistributedOptimizer` puts in front of the wrapped optimizer's class.

    `_buckets` does the communication, and is None if there is no other rank to reduce with.
    """

    param_groups: list[dict[str, Any]]
    _buckets: Buckets | None = None
    _is_synchronized = False
    _skips_synchronize = False

    def synchronize(self) -> None:
        """Waits for the reduced gradients, so that they can be clipped or unscaled."""
        if self._buckets:
            self._buckets.follow(_parameters_of(self))
            self._buckets.finish()
        self._is_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Around a `step()` that follows `synchronize()`."""
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    def set_backward_passes_per_step(self, passes: int) -> None:
        _require_passes(passes)
        self.backward_passes_per_step = passes
        if self._buckets:
            self._buckets.passes_per_step = passes

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        def closure_then_synchronize() -> Any:
            loss = closure and closure()
            if self._skips_synchronize or not self._buckets:
                return loss
            self.synchronize()
            # The line search of LBFGS must make the same decisions on all ranks.
            return self._buckets.total_of(loss) if isinstance(self, torch.optim.LBFGS) else loss

        if self._buckets and not self._skips_synchronize:
            self._synchronize_for_step(self._buckets.is_in_step(), has_closure=closure is not None)
        loss = super().step(closure_then_synchronize) if closure else super().step()
        self._is_synchronized = False
        return loss

    # PyTorch would otherwise run the step's hooks a second time, around this one.
    vars(step)["hooked"] = True

    def _synchronize_for_step(self, has_new_gradients: bool, *, has_closure: bool) -> None:
        # GradScaler sets this attribute during `scaler.step()`, for a fused optimizer.
        if has_new_gradients and hasattr(self, "found_inf"):
            raise bad_value(
                "GradScaler has seen only this rank's gradients; call optimizer.synchronize()"
                " first, and scaler.step() within optimizer.skip_synchronize()"
            )
        if has_closure and not has_new_gradients:
            return
        if self._is_synchronized and not has_new_gradients:
            warnings.warn(
                "step() reduces the gradients a second time; after synchronize(), call it within"
                " optimizer.skip_synchronize()",
                stacklevel=_caller.stack_level(),
            )
        self.synchronize()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps the same `param_groups` objects, which a scheduler may share with this one."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = groups

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        raise TypeError(
            "a DistributedOptimizer cannot be copied or pickled, since the copy would reduce"
            " nothing; use its state_dict()"
        )

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._buckets and self._buckets.is_in_step():
            raise AssertionError(
                _core.with_own_name(
                    "zero_grad() was called after backward(), while the gradients are being"
                    " reduced; call step() or synchronize() first"
                )
            )
        self._is_synchronized = False
        super().zero_grad(*args, **kwargs)


def _require_passes(passes: int) -> None:
    if passes < 1:
        raise bad_value(f"backward_passes_per_step cannot be {passes}; pass 1 or more")


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names_of(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, torch.Tensor]] | None
) -> dict[torch.Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise bad_value(
            "named_parameters holds no (name, parameter); pass model.named_parameters()"
        )
    if repeated := [
        name for name, count in Counter(name for name, _ in pairs).items() if count > 1
    ]:
        raise bad_value(f"named_parameters has {repeated[0]!r} twice; give each a name of its own")
    names = {parameter: name for name, parameter in pairs}
    if unnamed := sum(parameter not in names for parameter in _parameters_of(optimizer)):
        raise bad_value(f"named_parameters lacks {unnamed} of the optimizer's parameters; name all")
    return names
