"""Reduces an optimizer's gradients in buckets, each as soon as the backward pass has filled it.

This does not use the overlap of `GradientSum`, which needs a collective before each backward pass
and one order on all ranks. Horovod's API has no call that begins a step, and lets ranks reach their
optimizers in any order, so each bucket is one of its named operations.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distinit import _core, _log
from distinit._audit import fingerprint
from distinit.horovod import _operations
from distinit.horovod._basics import Max
from distinit.horovod._compression import compressed
from distinit.horovod._negotiation import Handle
from distinit.horovod._operations import Reduction
from distinit.horovod._process_sets import ProcessSet
from distinit.horovod.torch._autograd import plain

# The bits do not depend on these. An operation has a higher fixed cost on GPUs than on CPUs.
_BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}


@dataclass(eq=False)
class _Bucket:
    parameters: list[Tensor]
    name: str
    # How many of the parameters have their complete gradient in this step.
    arrived: int = 0
    # The parameters whose gradients were sent, each with a snapshot of the values that were sent.
    snapshots: dict[Tensor, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Buckets:
    """The gradients of one `DistributedOptimizer`.

    A hook on each parameter counts its backward passes, and starts a bucket's allreduce when all
    its gradients are complete. `finish` starts the remaining buckets and waits for all. It reduces
    a bucket again if the program has changed one of its gradients meanwhile, on any rank.
    """

    names: dict[Tensor, str]
    compression: Any
    passes_per_step: int
    reduction: Reduction
    sparse_as_dense: bool
    process_set: ProcessSet

    def __post_init__(self) -> None:
        self._name = f"optimizer {next(self.process_set._optimizer_numbers)}"
        self._buckets: list[_Bucket] = []
        self._passes: dict[Tensor, int] = {}
        self._in_flight: dict[_Bucket, Handle[list[Tensor]]] = {}
        self._has_warned = False

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """Makes buckets and hooks for the trained parameters that have none yet."""
        new = dict.fromkeys(p for p in parameters if p.requires_grad and p not in self._passes)
        # A backward pass reaches the last parameters first.
        for members in _divided(reversed(new)):
            index, first = len(self._buckets), self.names.get(members[0], "a parameter")
            self._buckets.append(_Bucket(members, f"{self._name}, bucket {index}, from {first}"))
            hook = functools.partial(_on_gradient, weakref.ref(self), index)
            for parameter in members:
                self._passes[parameter] = 0
                parameter.register_post_accumulate_grad_hook(hook)

    def is_in_step(self) -> bool:
        """Whether any gradient is complete, and `finish` has not been called since."""
        return any(bucket.arrived for bucket in self._buckets)

    def arrive(self, bucket_index: int, parameter: Tensor) -> None:
        self._passes[parameter] += 1
        if self._passes[parameter] > self.passes_per_step:
            raise AssertionError(
                _core.with_own_name(
                    f"the gradient of {self.names.get(parameter, 'a parameter')} was computed more"
                    f" than backward_passes_per_step={self.passes_per_step} times before step();"
                    " raise that, to accumulate gradients"
                )
            )
        bucket = self._buckets[bucket_index]
        bucket.arrived += self._passes[parameter] == self.passes_per_step
        if bucket.arrived == len(bucket.parameters):
            self._send(bucket)

    def finish(self) -> None:
        """Sets every gradient to the ranks' total. A gradient that a rank lacks counts as zeros."""
        try:
            changed = [self._has_changed(bucket) for bucket in self._buckets]
            for bucket in self._buckets:
                if bucket not in self._in_flight:
                    self._send(bucket)
            flags = torch.tensor(changed, dtype=torch.uint8, device="cpu")
            [changed_anywhere] = _operations.allreduce(
                [flags], Reduction(Max), self._name, self.process_set, list
            ).wait()
            for bucket, has_changed in zip(self._buckets, changed_anywhere.tolist(), strict=True):
                if has_changed:
                    self._send_again(bucket)
                self._receive(bucket)
        finally:
            self._passes = dict.fromkeys(self._passes, 0)
            self._in_flight.clear()
            for bucket in self._buckets:
                bucket.arrived, bucket.snapshots = 0, {}

    def total_of(self, loss: Any) -> Any:
        """Reduces a loss in the same way as the gradients."""
        addends = plain([torch.as_tensor(loss)])
        handle = _operations.allreduce(addends, self.reduction, None, self.process_set, list)
        return handle.wait()[0]

    def _send(self, bucket: _Bucket) -> None:
        sent = [p for p in bucket.parameters if p.requires_grad or self._passes[p]]
        gradients = self._gradients_of(sent)
        bucket.snapshots = dict(zip(sent, map(_snapshot_of, gradients), strict=True))
        values, decompressed = compressed(self.compression, gradients)
        self._in_flight[bucket] = _operations.allreduce(
            values, self.reduction, bucket.name, self.process_set, decompressed
        )

    def _has_changed(self, bucket: _Bucket) -> bool:
        """Compares values, since a version counter misses writes by `data` and fused kernels."""
        gradients = self._gradients_of(list(bucket.snapshots))
        return not all(map(_matches, gradients, bucket.snapshots.values()))

    def _send_again(self, bucket: _Bucket) -> None:
        if not self._has_warned and self.process_set.rank() == 0:
            self._has_warned = True
            _log.warn(
                "gradients were changed between backward() and step(), so they are reduced again;"
                " to clip or unscale the reduced ones, call optimizer.synchronize() first, and"
                " step() within optimizer.skip_synchronize()"
            )
        self._in_flight[bucket].wait()
        self._send(bucket)

    def _receive(self, bucket: _Bucket) -> None:
        for parameter, total in zip(bucket.snapshots, self._in_flight[bucket].wait(), strict=True):
            if parameter.grad.is_sparse:
                parameter.grad = total.to_sparse(parameter.grad.sparse_dim())
            else:
                parameter.grad.data.copy_(total)

    def _gradients_of(self, parameters: list[Tensor]) -> list[Tensor]:
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        return plain([item.to_dense() for item in gradients] if self.sparse_as_dense else gradients)


def _on_gradient(owner: "weakref.ref[Buckets]", bucket_index: int, parameter: Tensor) -> None:
    """The reference is weak, so the hooks of an optimizer that was deleted do nothing."""
    if buckets := owner():
        buckets.arrive(bucket_index, parameter)


def _divided(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    members, total_bytes = [], 0
    for parameter in parameters:
        members.append(parameter)
        total_bytes += parameter.nbytes
        if total_bytes >= _BUCKET_BYTES.get(parameter.device.type, 0):
            yield members
            members, total_bytes = [], 0
    if members:
        yield members


def _snapshot_of(gradient: Tensor) -> Any:
    """A fingerprint, or on a GPU a copy, since hashing would make the backward pass wait."""
    return gradient.clone() if gradient.is_cuda else fingerprint(gradient)


def _matches(gradient: Tensor, snapshot: Any) -> bool:
    if not gradient.is_cuda:
        return bool(fingerprint(gradient) == snapshot)
    # They are compared as bytes, so that NaN equals NaN.
    return bool(torch.equal(*(part.reshape(-1).view(torch.uint8) for part in (gradient, snapshot))))
