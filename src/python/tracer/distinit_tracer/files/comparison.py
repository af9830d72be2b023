"""Says whether two files of tensors hold the same values, or values within a tolerance."""

import math
import pickle
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from distinit_tracer.files import archives, numpy_format, torch_format
from distinit_tracer.files.elements import Distance
from distinit_tracer.files.graphs import Difference, Walk
from distinit_tracer.files.safetensors_format import read_safetensors
from distinit_tracer.files.values import Blob, Object

# What the readers may raise for a file that is damaged, or of another format.
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    pickle.PickleError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
# A small tensor is measured as if its elements had this many times the typical size in the file.
# That leaves room for a bias near zero, in which an optimizer has magnified nothing but rounding.
_SMALL_TENSOR_ALLOWANCE = 10


def compare(expected: str, found: str, tolerance: float | None) -> dict[str, Any]:
    """The answer has a "failure" if the values of the files cannot be compared."""
    walk = Walk()
    try:
        with Path(expected).open("rb") as one, Path(found).open("rb") as other:
            differences = list(walk.differences(_read(one), _read(other)))
    except MemoryError:
        failure = "there is not enough memory to compare its values; free some, or raise ulimit -v"
        return {"failure": failure, "is_undecided": True}
    except _DAMAGE as error:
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


def _read(file: IO[bytes]) -> Any:
    start = file.read(32)
    file.seek(0)
    if start.startswith(archives.MAGIC):
        members = archives.members_of(file)
        if torch_format.is_torch_archive(members):
            return torch_format.read_archive(members)
        if all(name.endswith(".npy") for name in members):
            members = {
                name.removesuffix(".npy"): numpy_format.read_array(data)
                for name, data in members.items()
            }
        return Object("a zip archive", named=members)
    if start.startswith(numpy_format.MAGIC):
        return numpy_format.read_array(Blob.of_file(file))
    if torch_format.LEGACY_MAGIC in start:
        return torch_format.read_legacy(file)
    return read_safetensors(Blob.of_file(file))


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
