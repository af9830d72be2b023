"""Reduces an optimizer's gradients in buckets, each as soon as the backward pass has filled it."""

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

# The bits do not depend on these. An operation on GPUs has the higher fixed cost.
_BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}


@dataclass(eq=False)
class _Bucket:
    parameters: list[Tensor]
    title: str
    arrived: int = 0
    handle: Handle[list[Tensor]] | None = None
    # The parameters whose gradients were sent, and a record of the values that those had.
    sent: list[Tensor] = field(default_factory=list)
    record: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class Buckets:
    names: dict[Tensor, str]
    compression: Any
    passes_per_step: int
    reduction: Reduction
    sparse_as_dense: bool
    process_set: ProcessSet

    def __post_init__(self) -> None:
        self._name = f"optimizer {next(self.process_set._optimizers)}"
        self._buckets: list[_Bucket] = []
        self._passes: dict[Tensor, int] = {}
        self._has_warned = False

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """Takes in those that are trained and new to it."""
        new = dict.fromkeys(p for p in parameters if p.requires_grad and p not in self._passes)
        # A backward pass comes to the last ones first.
        for members in _divided(reversed(new)):
            first = self.names.get(members[0], "a parameter")
            title = f"{self._name}, bucket {len(self._buckets)}, from {first}"
            bucket = _Bucket(members, title)
            self._buckets.append(bucket)
            hook = functools.partial(_on_gradient, weakref.ref(self), weakref.ref(bucket))
            for parameter in members:
                self._passes[parameter] = 0
                parameter.register_post_accumulate_grad_hook(hook)

    def is_in_step(self) -> bool:
        """Whether a gradient is complete, and has not been reduced."""
        return any(bucket.arrived for bucket in self._buckets)

    def arrive(self, bucket: _Bucket, parameter: Tensor) -> None:
        self._passes[parameter] += 1
        if self._passes[parameter] > self.passes_per_step:
            raise AssertionError(
                _core.with_own_name(
                    f"the gradient of {self.names.get(parameter, 'a parameter')} was computed more"
                    f" than backward_passes_per_step={self.passes_per_step} times before step();"
                    " raise that, to accumulate gradients"
                )
            )
        bucket.arrived += self._passes[parameter] == self.passes_per_step
        if bucket.arrived == len(bucket.parameters):
            self._send(bucket)

    def finish(self) -> None:
        """Sets every gradient to the ranks' total. One that a rank lacks counts as zeros."""
        try:
            changed = [
                bucket.handle is not None and self._has_changed(bucket) for bucket in self._buckets
            ]
            for bucket in self._buckets:
                if bucket.handle is None:
                    self._send(bucket)
            flags = torch.tensor(changed, dtype=torch.uint8, device="cpu")
            [anywhere] = _operations.allreduce(
                [flags], Reduction(Max), self._name, self.process_set, list
            ).wait()
            for bucket, has_changed in zip(self._buckets, anywhere.tolist(), strict=True):
                if has_changed:
                    self._send_again(bucket)
                self._receive(bucket)
        finally:
            self._forget_step()

    def total_of(self, loss: Any) -> Any:
        own = plain([torch.as_tensor(loss)])
        return _operations.allreduce(own, self.reduction, None, self.process_set, list).wait()[0]

    def _forget_step(self) -> None:
        self._passes = dict.fromkeys(self._passes, 0)
        for bucket in self._buckets:
            bucket.arrived, bucket.handle, bucket.record = 0, None, []

    def _send(self, bucket: _Bucket) -> None:
        bucket.sent = [p for p in bucket.parameters if p.requires_grad or self._passes[p]]
        gradients = self._gradients_of(bucket)
        bucket.record = [_record_of(gradient) for gradient in gradients]
        values, decompressed = compressed(self.compression, gradients)
        bucket.handle = _operations.allreduce(
            values, self.reduction, bucket.title, self.process_set, decompressed
        )

    def _has_changed(self, bucket: _Bucket) -> bool:
        """A version counter would miss writes through `data`, and those of some fused kernels."""
        return not all(map(_matches, self._gradients_of(bucket), bucket.record))

    def _send_again(self, bucket: _Bucket) -> None:
        if not self._has_warned and self.process_set.rank() == 0:
            self._has_warned = True
            _log.warn(
                "gradients were changed between backward() and step(), so they are reduced again;"
                " to clip or unscale the reduced ones, call optimizer.synchronize() first, and"
                " step() within optimizer.skip_synchronize()"
            )
        assert bucket.handle is not None
        bucket.handle.wait()
        self._send(bucket)

    def _receive(self, bucket: _Bucket) -> None:
        assert bucket.handle is not None
        for parameter, total in zip(bucket.sent, bucket.handle.wait(), strict=True):
            if parameter.grad.is_sparse:
                parameter.grad = total.to_sparse(parameter.grad.sparse_dim())
            else:
                parameter.grad.data.copy_(total)

    def _gradients_of(self, bucket: _Bucket) -> list[Tensor]:
        for parameter in bucket.sent:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in bucket.sent]
        return plain([item.to_dense() for item in gradients] if self.sparse_as_dense else gradients)


def _on_gradient(
    owner: "weakref.ref[Buckets]", bucket: "weakref.ref[_Bucket]", parameter: Tensor
) -> None:
    """The hooks of an optimizer that was dropped do nothing."""
    if (buckets := owner()) and (own := bucket()):
        buckets.arrive(own, parameter)


def _divided(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    members, size = [], 0
    for parameter in parameters:
        members.append(parameter)
        size += parameter.nbytes
        if size >= _BUCKET_BYTES.get(parameter.device.type, 0):
            yield members
            members, size = [], 0
    if members:
        yield members


def _record_of(gradient: Tensor) -> Any:
    """A fingerprint would make the backward pass wait for a GPU, so there it is a copy."""
    return gradient.clone() if gradient.is_cuda else fingerprint(gradient)


def _matches(gradient: Tensor, record: Any) -> bool:
    if not gradient.is_cuda:
        return bool(fingerprint(gradient) == record)
    # As bytes, so that NaN equals NaN.
    return bool(torch.equal(*(part.reshape(-1).view(torch.uint8) for part in (gradient, record))))
