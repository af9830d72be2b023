"""Takes over FSDP2's units, through its private API. Check this file at each new release.

A unit is the set of parameters that one call of `fully_shard` manages, and that FSDP2 gathers
together. FSDP2's public hook for gradients does not say which parameters they belong to, and one
rank skips it. So distinit takes the gradients before FSDP2 would reduce them.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distinit import _core, _shard_origins, _shards, _strict, _tensors
from distinit._audit import fingerprint
from distinit._core import Group
from distinit._errors import bad_input
from distinit._patching import require_attributes

# Gradients of whole parameters, by the id of the sharded parameter.
Gradients = dict[int, Tensor]


class Unit:
    """Stands in for one unit's all-gather, as FSDP2's `AllGather`, and takes its gradients."""

    def __init__(self, group: Group, fsdp_group: Any, gather: Callable[..., None]) -> None:
        """`gather(unit, output, own_part)` makes the all-gather on `group`."""
        require_attributes(
            fsdp_group,
            "pre_forward",
            "post_backward",
            "reduce_grads",
            "reduce_scatter_unused_params",
        )
        self.origin = _shard_origins.note_unit(fsdp_group)
        self.number = self.origin.number
        self.device: torch.device = fsdp_group.device
        # Whether the unit belongs to a module whose gradients distinit sums.
        self.is_trained = False
        # While this is set, it gets the gradients after each backward pass through the unit.
        self.receiver: Callable[[Gradients], None] | None = None
        self._group = group
        self._fsdp_group = fsdp_group
        self._gather = gather
        self._stock_gather = fsdp_group._all_gather_comm
        fsdp_group._all_gather_comm = self
        fsdp_group.pre_forward, fsdp_group.post_backward = (
            self._before_forward,
            self._after_backward,
        )

    def detach(self) -> None:
        """Gives the unit back to FSDP2."""
        self._fsdp_group._all_gather_comm = self._stock_gather
        del self._fsdp_group.pre_forward, self._fsdp_group.post_backward

    @property
    def parameters(self) -> list[Tensor]:
        """The sharded ones. While the unit is gathered, its layers hold others."""
        return [entry.sharded_param for entry in self._fsdp_group.fsdp_params]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_options: Any) -> None:
        self._gather(self, output_tensor.view(torch.uint8), input_tensor.view(torch.uint8))

    def own_part(self) -> Tensor:
        """The bytes that FSDP2 would pass as this rank's part of the all-gather."""
        parts = []
        for entry in self._fsdp_group.fsdp_params:
            parameter = entry.sharded_param
            dtype = entry.mp_policy.param_dtype if parameter.is_floating_point() else None
            size = _shards.rows_of_a_shard(parameter) * _shards.row_size(parameter)
            part = torch.zeros(size, dtype=dtype or parameter.dtype, device=self.device)
            shard = _shards.shard_of(parameter).detach().reshape(-1)
            part[: len(shard)] = shard
            parts.append(part.view(torch.uint8))
        return torch.cat(parts)

    def take_gradients(self) -> Gradients:
        gradients = {}
        for sharded, whole in self._with_gradients():
            gradients[id(sharded)], whole.grad = whole.grad, None
        return gradients

    def reshard(self) -> None:
        self._fsdp_group.reshard()
        # This drops what FSDP2 has prefetched, which the next update would make stale.
        self._fsdp_group.finalize_backward()

    def _with_gradients(self) -> list[tuple[Tensor, Any]]:
        """Each sharded parameter whose whole counterpart has a gradient, and that counterpart."""
        pairs = (
            (entry.sharded_param, getattr(entry, "_unsharded_param", None))
            for entry in self._fsdp_group.fsdp_params
        )
        return [pair for pair in pairs if pair[1] is not None and pair[1].grad is not None]

    def _before_forward(self, *arguments: Any) -> Any:
        if self.receiver is not None:
            # Scripts turn this off for all but a rank's last micro-batch. That would change the
            # type of the gradients, by the number of ranks.
            self._fsdp_group.reduce_grads = True
        return type(self._fsdp_group).pre_forward(self._fsdp_group, *arguments)

    def _after_backward(self, *arguments: Any) -> None:
        if self.receiver is None and self._with_gradients():
            self._refuse_stray_gradients()
        gradients = {}
        if _core.is_in_micro_batch():
            gradients = self.take_gradients()
            self._fsdp_group.reduce_scatter_unused_params = False
        type(self._fsdp_group).post_backward(self._fsdp_group, *arguments)
        # Without a receiver, this is a step of another model, as in a GAN. Nobody needs these.
        if self.receiver is not None and gradients:
            self.receiver(gradients)

    def _refuse_stray_gradients(self) -> None:
        if self.is_trained and not _core.is_in_micro_batch():
            _strict.refuse(
                self._group,
                "a backward pass has gone through a sharded model outside a micro-batch, where"
                " FSDP2 would average its gradients by the number of ranks; make it inside the loop"
                " over micro-batches, or call torch.autograd.grad for the inputs' gradients",
            )
        if not self.is_trained and _core.is_in_micro_batch():
            raise bad_input(
                "a micro-batch has given gradients to a sharded model that no GradientSum has;"
                " make it part of the module, or freeze it with requires_grad_(False)"
            )


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` has wrapped the module, or any of its layers."""
    return next(_states_in(module), None) is not None


def fsdp_groups_in(module: torch.nn.Module) -> dict[str, Any]:
    """FSDP2's own object for each unit, by the path of the unit's first layer."""
    return {
        f"{path}#{index}" if index else path: fsdp_group
        for path, state in _states_in(module)
        for index, fsdp_group in enumerate(state._fsdp_param_groups)
    }


def unit_of(fsdp_group: Any) -> Unit | None:
    unit = fsdp_group._all_gather_comm
    return unit if isinstance(unit, Unit) else None


def reshard(module: torch.nn.Module) -> None:
    """Gives the layers their sharded parameters. A forward pass may have left whole ones there."""
    for fsdp_group in fsdp_groups_in(module).values():
        fsdp_group.reshard()


def forget_pass(module: torch.nn.Module) -> None:
    """Resets FSDP2 after a forward or backward pass that was left early."""
    for _, state in _states_in(module):
        if state._is_root:
            state._reset_iter_state()


def describe_wrapping(module: torch.nn.Module) -> str:
    """The units and the types that they compute in, which affect the bits."""
    units = [
        f"{path}: {[entry.mp_policy.param_dtype for entry in fsdp_group.fsdp_params]}"
        for path, fsdp_group in fsdp_groups_in(module).items()
    ]
    return f"{len(units)} units of FSDP2, #{fingerprint(units)[:8]}" if units else "none"


def problem_with(group: Group, fsdp_group: Any) -> str:
    """Says how a unit is not sharded by rows over exactly the ranks of `group`, if it is not."""
    if fsdp_group._use_post_forward_mesh:
        return "has a number for reshard_after_forward; pass True or False"
    ranks = _core.job_ranks_of(group)
    # Listing a mesh's ranks is slow, and a unit's parameters share their mesh.
    checked_mesh = None
    for entry in fsdp_group.fsdp_params:
        parameter = entry.sharded_param
        if not _shards.is_sharded(parameter):
            return (
                f"has the placements {parameter.placements}. distinit supports FSDP2 on a mesh of"
                " one dimension, with its default shard_placement_fn, and without tensor"
                " parallelism or replicas"
            )
        if (
            parameter.device_mesh is not checked_mesh
            and (in_mesh := _shards.job_ranks_of(parameter)) != ranks
        ):
            return (
                f"has a mesh of the ranks {in_mesh}; give it the ranks {ranks}, which share the"
                " micro-batches"
            )
        checked_mesh = parameter.device_mesh
        if problem := _tensors.problem_with(_shards.shard_of(parameter)):
            return f"has a parameter that cannot be used: {problem}"
    return ""


def _states_in(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    seen = set()
    for path, layer in module.named_modules() if wrapper else ():
        # Layers that were wrapped in one call have one state.
        if isinstance(layer, wrapper or ()) and id(state := layer._get_fsdp_state()) not in seen:
            require_attributes(state, "_fsdp_param_groups")
            seen.add(id(state))
            yield path, state
