"""Brings arrays and tensors into the form that the extension reads, copying only where it must.

The extension checks what it gets once more, and refuses whatever it would misread.
"""

import array
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from distinit import _core, _tensors
from distinit._errors import bad_input

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor, or whatever else has DLPack or the buffer protocol."""

_DLPACK_CUDA = (2, 13)
_DLPACK_DEFAULT_STREAM = 1
_IMMUTABLE = ("tensorflow", "keras", "jax", "jaxlib")


def readable(values: Array, role: str = "the tensor") -> Array:
    """Dense and in row-major order, on its own device."""
    if _is_a("torch", "Tensor", values):
        return _tensors.readable(values, role)
    if isinstance(values, float):
        return array.array("d", [values])
    if isinstance(values, int):
        if not -(2**63) <= values < 2**64:
            raise bad_input(f"a number of {values.bit_length()} bits is too large; the limit is 64")
        return array.array("q" if values < 2**63 else "Q", [values])
    _refuse_masked(values)
    is_foreign = hasattr(values, "__array__") and not hasattr(values, "__dlpack__")
    if is_foreign or _is_a("numpy", "ndarray", values):
        import numpy

        values = numpy.asarray(values)
        return numpy.require(values, values.dtype.newbyteorder("="), ["C", "A"])
    return values


def readable_on_host(values: Array, role: str = "the tensor") -> Array:
    values = readable(values, role)
    if _is_a("torch", "Tensor", values):
        return values.cpu()
    if is_on_gpu(values):
        import numpy

        return readable(numpy.from_dlpack(values, device="cpu"))
    return values


def writable(out: Array) -> Array:
    """The same memory as `out`."""
    _refuse_masked(out)
    if _is_a("torch", "Tensor", out):
        return _tensors.writable(out)
    # Their DLPack does not say that they are read-only.
    if type(out).__module__.partition(".")[0] in _IMMUTABLE:
        raise bad_input(f"a {type(out).__name__} cannot be written in place; pass a NumPy array")
    return out


def writable_on_host(out: Array) -> tuple[Array, Callable[[], Array]]:
    """What to write to, and a function to call afterwards, which returns `out`.

    A PyTorch tensor on a GPU, unaligned or in another order is written through a copy.
    """
    return _writable_dense(out, on_host=True)


def writable_on_device(out: Array) -> tuple[Array, Callable[[], Array]]:
    """The same, but any copy is on the tensor's own device."""
    return _writable_dense(out, on_host=False)


def _writable_dense(out: Array, *, on_host: bool) -> tuple[Array, Callable[[], Array]]:
    target = dense = writable(out)
    if _is_a("torch", "Tensor", target):
        dense = _tensors.aligned((target.cpu() if on_host else target).contiguous())

    def copy_back() -> Array:
        if dense is not target:
            target.copy_(dense)
        return out

    return dense, copy_back


def result_like(values: Array, work: _core.Work) -> Callable[[], Array]:
    """Fetches `work`'s result: as a tensor on the same device for a tensor, else for NumPy."""
    if not _is_a("torch", "Tensor", values):
        return lambda: work.result(False)
    device = values.device
    return lambda: work.result(True).to(device)


def can_sum_on_gpu(values: Array) -> bool:
    if _is_a("torch", "Tensor", values):
        return bool(values.is_cuda and values.is_floating_point() and _core.built_with_cuda())
    # Another library's array cannot be written through the host.
    return is_on_gpu(values)


def is_on_gpu(values: Array) -> bool:
    if _is_a("torch", "Tensor", values):
        return bool(values.is_cuda)
    return hasattr(values, "__dlpack_device__") and values.__dlpack_device__()[0] in _DLPACK_CUDA


def with_stream(tensors: Sequence[Array]) -> tuple[list[Array], int | None]:
    """The tensors, and the CUDA stream on which they are ready; None is the default stream."""
    on_gpu = [tensor for tensor in tensors if is_on_gpu(tensor)]
    if on_gpu and all(_is_a("torch", "Tensor", tensor) for tensor in on_gpu):
        stream = sys.modules["torch"].cuda.current_stream(on_gpu[0].device)
        return list(tensors), stream.cuda_stream
    return [
        tensor.__dlpack__(stream=_DLPACK_DEFAULT_STREAM) if is_on_gpu(tensor) else tensor
        for tensor in tensors
    ], None


def _is_a(module: str, name: str, value: object) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse_masked(values: Array) -> None:
    if _is_a("numpy.ma", "MaskedArray", values):
        raise bad_input("a masked array's mask would be ignored; pass its filled() values")
