"""Matches the entries of two checkpoints by their names, and lists those that differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distinit_tracer.checkpoints.bookkeeping import LIGHTNING_KEY, STATE_FILE
from distinit_tracer.checkpoints.chunks import ChunkedTensor, compare_elements
from distinit_tracer.checkpoints.entries import SCALARS, Entries, Name
from distinit_tracer.checkpoints.errors import BadCheckpoint
from distinit_tracer.checkpoints.reading import Checkpoint, read_checkpoint
from distinit_tracer.files.graphs import Walk, text_of

# One difference, as the JSON report has it. Each has a "name", and a "text" for people.
Finding = dict[str, Any]


@dataclass
class Comparison:
    """The differences between the checkpoints A and B. The fields are those of the JSON report."""

    has_manifest: list[bool]
    # The number of tensors that both checkpoints have.
    tensors: int = 0
    differing_manifest_entries: list[Finding] = field(default_factory=list)
    tensors_only_in_a: list[Finding] = field(default_factory=list)
    tensors_only_in_b: list[Finding] = field(default_factory=list)
    differing_tensors: list[Finding] = field(default_factory=list)
    differing_values: list[Finding] = field(default_factory=list)


def compare(first: Path, second: Path) -> Comparison:
    """Raises BadCheckpoint if one of them is missing or damaged, or has no tensors."""
    one, other = read_checkpoint(first), read_checkpoint(second)
    result = Comparison(has_manifest=[bool(one.manifest), bool(other.manifest)])
    if all(result.has_manifest):
        result.differing_manifest_entries = list(_compare_manifests(one.manifest, other.manifest))
    elif any(result.has_manifest):
        # A stock framework writes none of what distinit adds beside the manifest.
        one.values, other.values = _without_additions(one), _without_additions(other)

    _compare_values(one.values, other.values, result)
    for path, checkpoint in ((first, one), (second, other)):
        if not checkpoint.tensors and result.tensors == 0:
            raise BadCheckpoint(f"nothing to compare: found no tensors in {str(path)!r}")

    shared = [name for name in one.tensors if name in other.tensors]
    result.tensors += len(shared)
    result.tensors_only_in_a = _tensors_only_in(one, other)
    result.tensors_only_in_b = _tensors_only_in(other, one)
    for name in shared:
        if finding := _compare_tensors(one.tensors[name], other.tensors[name]):
            result.differing_tensors.append({"name": _text_of_name(name), **finding})
    return result


def _compare_manifests(one: dict[str, str], other: dict[str, str]) -> Iterator[Finding]:
    for name in sorted(one | other):
        if one.get(name) != other.get(name):
            texts = (repr(side[name]) if name in side else "absent" for side in (one, other))
            yield {"name": name, "a": one.get(name), "b": other.get(name), "text": _both(*texts)}


def _without_additions(checkpoint: Checkpoint) -> Entries:
    additions = ((STATE_FILE,), (LIGHTNING_KEY,), ("__metadata__",))
    return {name: value for name, value in checkpoint.values.items() if name[:1] not in additions}


def _tensors_only_in(checkpoint: Checkpoint, other: Checkpoint) -> list[Finding]:
    return [
        {"name": _text_of_name(name), "text": tensor.form}
        for name, tensor in checkpoint.tensors.items()
        if name not in other.tensors
    ]


def _compare_tensors(one: ChunkedTensor, other: ChunkedTensor) -> Finding | None:
    forms = {"a": one.form, "b": other.form}
    if one.form != other.form:
        kind = "type" if one.dtype != other.dtype else "shape"
        return {"kind": kind, **forms, "text": _both(one.form, other.form)}
    difference = compare_elements(one, other)
    if difference is None:
        return None
    count, total, index = difference.count, math.prod(one.shape), list(difference.index)
    values = _both(difference.one, difference.other)
    amount = f"{count} of {total} elements {'differs' if count == 1 else 'differ'}"
    return {
        "kind": "bits",
        **forms,
        "elements": total,
        "differing_elements": count,
        "first": {"index": index, "a": difference.one, "b": difference.other},
        "text": f"{amount}; the first, at {index}, is {values}" if total > 1 else values,
    }


def _compare_values(one: Entries, other: Entries, result: Comparison) -> None:
    """It counts the tensors within objects too, such as those of a model that was pickled whole."""
    for name in one | other:
        texts = [_text_of_value(side[name]) if name in side else "absent" for side in (one, other)]
        text = _both(*texts)
        if name in one and name in other:
            walk = Walk()
            differences = list(walk.differences(one[name], other[name]))
            result.tensors += walk.tensors
            if not differences:
                continue
            if texts[0] == texts[1]:
                text = (
                    f"{texts[0]} in both, but in B at {differences[0].name}, {differences[0].text}"
                )
        result.differing_values.append({"name": _text_of_name(name), "text": text})


def _text_of_value(value: Any) -> str:
    is_flat = isinstance(value, (list, tuple)) and all(isinstance(part, SCALARS) for part in value)
    return repr(value) if is_flat and len(value) <= 4 else text_of(value)


def _both(one: str, other: str) -> str:
    return f"{one} in A and {other} in B"


def _text_of_name(name: Name) -> str:
    return "/".join(name) or "(the saved object)"
