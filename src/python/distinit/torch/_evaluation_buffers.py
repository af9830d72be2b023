"""Finds the buffers that a batch of an evaluation writes.

The ranks share an evaluation's batches, so such a write would reach only the later batches of the
same rank. A buffer that a layer does not save, such as the frequencies of dynamic RoPE, is a cache,
and is put back. Any other may be a result that the program needs, so a write to it is refused.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from distinit import _strict, _tensors
from distinit._audit import fingerprint
from distinit._collectives import allgather_object
from distinit._core import Group
from distinit.torch._assignments import differing_keys, is_plain_attribute

# Buffers beyond this total, such as a quantized model's weights, are not copied. They are hashed as
# the evaluation begins and ends, and a write to one cannot be undone.
_MOST_BYTES_COPIED = 64 << 20


class EvaluationBuffers:
    """Watches a module's buffers through one evaluation.

    Make one as the evaluation begins, call `undo_writes` after each batch, and call
    `check_large_buffers` at the end.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._layers = [
            (path, layer, dict(layer._buffers), dict(vars(layer)))
            for path, layer in module.named_modules()
            if layer._buffers
        ]
        self._compared: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._hashed: list[tuple[str, Tensor, str]] = []
        budget = _MOST_BYTES_COPIED
        plain = [item for item in module.named_buffers() if _tensors.has_plain_values(item[1])]
        for name, buffer in sorted(plain, key=lambda item: item[1].nbytes):
            budget -= buffer.nbytes
            if budget >= 0:
                self._compared[buffer.device].append(buffer)
            else:
                self._hashed.append((name, buffer, fingerprint(buffer)))
        self._copies = {
            id(buffer): buffer.detach().clone()
            for buffers in self._compared.values()
            for buffer in buffers
        }
        self._bytes = {place: _joined(buffers) for place, buffers in self._compared.items()}

    def undo_writes(self) -> list[str]:
        """Restores the caches that a batch has written. Returns a message for each other write."""
        written = {
            id(buffer)
            for place, buffers in self._compared.items()
            if not _joined(buffers).equal(self._bytes[place])
            for buffer in buffers
            if not _joined([buffer]).equal(_joined([self._copies[id(buffer)]]))
        }
        problems = []
        for path, layer, buffers, attributes in self._layers:
            names = differing_keys(buffers, layer._buffers)
            names += [name for name, buffer in buffers.items() if id(buffer) in written]
            lasting = [
                name for name in names if not path or name not in layer._non_persistent_buffers_set
            ]
            if lasting:
                problems.append(_describe_write(f"{path}.{lasting[0]}" if path else lasting[0]))
            elif names:
                self._put_back(layer, buffers, attributes, written)
        return problems

    def check_large_buffers(self, group: Group) -> None:
        """Collective. Refuses a write to a buffer that was too large to copy."""
        written = [name for name, buffer, before in self._hashed if fingerprint(buffer) != before]
        for names in allgather_object(group, written, name="buffers after an evaluation"):
            for name in names:
                _strict.refuse(
                    group, _describe_write(name), topic="evaluation writes", on_all_ranks=True
                )

    def _put_back(
        self, layer: Any, buffers: dict[str, Any], attributes: dict[str, Any], written: set[int]
    ) -> None:
        """Gives a layer its earlier buffers, and the plain attributes that go with them."""
        layer._buffers.clear()
        layer._buffers.update(buffers)
        for buffer in buffers.values():
            if id(buffer) in written:
                buffer.data = self._copies[id(buffer)].clone()
        now = vars(layer)
        for name in differing_keys(attributes, now):
            if is_plain_attribute(now.get(name)) and is_plain_attribute(attributes.get(name)):
                now.pop(name, None)
                now.update({name: attributes[name]} if name in attributes else {})


def _describe_write(name: str) -> str:
    return (
        f"a batch of an evaluation has written buffer {name!r}. The ranks share those batches, so"
        " the model would depend on their number. Keep the buffer fixed in evaluation, as by"
        " disabling a quantization observer, or under Lightning pass shard_evaluation=False"
    )


def _joined(buffers: list[Tensor]) -> Tensor:
    """Concatenates the buffers' bytes, so that one comparison covers all, and NaN equals NaN."""
    flat = (buffer.detach().reshape(-1) for buffer in buffers)
    dense = (
        part if part.stride(0) == 1 else part.new_empty(len(part)).copy_(part) for part in flat
    )
    return torch.cat([part.view(torch.uint8) for part in dense])
