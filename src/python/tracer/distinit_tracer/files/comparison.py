"""Says whether two files of tensors hold the same values, or values within a tolerance."""

import math
from pathlib import Path
from typing import Any

from distinit_tracer.files.elements import Distance
from distinit_tracer.files.formats import DAMAGE, read_file
from distinit_tracer.files.graphs import Difference, Walk

# A small tensor is measured as if its elements had this many times the typical size in the file.
# That leaves room for a bias near zero, in which an optimizer has magnified nothing but rounding.
_SMALL_TENSOR_ALLOWANCE = 10


def compare(expected: str, found: str, tolerance: float | None) -> dict[str, Any]:
    """The answer has a "failure" if the values of the files cannot be compared."""
    walk = Walk()
    try:
        with Path(expected).open("rb") as one, Path(found).open("rb") as other:
            differences = list(walk.differences(read_file(one), read_file(other)))
    except MemoryError:
        failure = "there is not enough memory to compare its values; free some, or raise ulimit -v"
        return {"failure": failure, "is_undecided": True}
    except DAMAGE as error:
        return {"failure": f"it is damaged, or of another format: {error}"}
    if not differences:
        return {"tensors": walk.tensors}
    joint_gap, single_gaps = _gaps_of(differences)
    gap = max([joint_gap, *single_gaps])
    # What cannot be rounding is reported first, and otherwise what exceeds the tolerance most.
    first = min(differences, key=lambda difference: difference.distance is not None)
    if first.distance is not None and tolerance is not None and gap > tolerance:
        first = differences[single_gaps.index(max(single_gaps))]
    return {
        "tensors": walk.tensors,
        "differing": len(differences),
        "name": first.name,
        "text": first.text,
        "gap": gap,
        "is_tolerated": tolerance is not None and first.distance is not None and gap <= tolerance,
    }


def _gaps_of(differences: list[Difference]) -> tuple[float, list[float]]:
    """The gap of all tensors together, and that of each difference that may be rounding.

    Each is measured by itself too, because large weights would hide a change in a small tensor.
    A scalar, such as a loss, is measured only by itself.
    """
    measured = [(each.distance, each.elements) for each in differences if each.distance]
    tensors = [(distance, count) for distance, count in measured if count > 1]
    together = sum((distance for distance, _ in tensors), Distance())
    elements = sum(count for _, count in tensors)
    # The limit of 1 keeps a tensor of large numbers from hiding the others.
    typical = min(1.0, together.size / math.sqrt(elements or 1))
    floor = _SMALL_TENSOR_ALLOWANCE * typical
    return together.gap(), [
        distance.gap(floor * math.sqrt(count) if count > 1 else 0.0) for distance, count in measured
    ]
