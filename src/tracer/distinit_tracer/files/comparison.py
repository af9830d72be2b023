"""Says whether two files of tensors hold the same values, or values within a tolerance."""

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
from distinit_tracer.files.values import Blob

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
    gap = _largest_gap(differences)
    # What cannot be rounding is reported first.
    first = min(differences, key=lambda difference: difference.distance is not None)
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
        if not all(name.endswith(".npy") for name in members):
            return members
        return {
            name.removesuffix(".npy"): numpy_format.read_array(data)
            for name, data in members.items()
        }
    if start.startswith(numpy_format.MAGIC):
        return numpy_format.read_array(Blob.of_file(file))
    if torch_format.LEGACY_MAGIC in start:
        return torch_format.read_legacy(file)
    return read_safetensors(Blob.of_file(file))


def _largest_gap(differences: list[Difference]) -> float:
    """Tensors are measured together, since a bias near zero may hold nothing but rounding.

    A scalar, such as a loss, is measured by itself, because the weights would hide its change.
    """
    together, gaps = Distance(), []
    for difference in differences:
        if difference.distance is None:
            continue
        if difference.is_scalar:
            gaps.append(difference.distance.gap)
        else:
            together += difference.distance
    return max([together.gap, *gaps])
