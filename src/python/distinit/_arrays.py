"""Converts arrays and tensors to the form that the C++ extension reads, copying only if it must.

The extension needs dense, aligned, row-major memory. It checks each array again, and refuses any
that it would misread. This file never imports PyTorch.
"""

import array
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from distinit import _core, _tensors
from distinit._core import Group
from distinit._errors import bad_input

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor, or whatever else has DLPack or the buffer protocol."""

# DLPack's device types for CUDA memory and for CUDA managed memory.
_DLPACK_CUDA = (2, 13)
_DLPACK_DEFAULT_STREAM = 1
# The packages whose arrays are read-only, although their DLPack capsules do not say so.
_IMMUTABLE_LIBRARIES = ("tensorflow", "keras", "jax", "jaxlib")


def readable(values: Array, role: str = "the tensor") -> Array:
    """Returns the values dense and in row-major order, on their own device.

    `role` is what an error message calls them.
    """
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
    """Like `readable`, but values on a GPU are copied to host memory."""
    values = readable(values, role)
    if _is_a("torch", "Tensor", values):
        return values.cpu()
    if is_on_gpu(values):
        import numpy

        # TensorFlow's DLPack cannot copy to another device, and CuPy's arrays can be copied only
        # through DLPack.
        is_immutable = _library_of(values) in _IMMUTABLE_LIBRARIES
        return readable(
            numpy.asarray(values) if is_immutable else numpy.from_dlpack(values, device="cpu")
        )
    return values


def all_readable_on_host(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Applies `readable_on_host` to each array, but waits only once for each GPU."""
    copies, devices = {}, set()
    for name, values in arrays.items():
        role = f"the tensor {name!r}" if name else "the tensor"
        if is_cuda_tensor(values):
            copies[name] = readable(values, role).to("cpu", non_blocking=True)
            devices.add(values.device)
        else:
            copies[name] = readable_on_host(values, role)
    for device in devices:
        sys.modules["torch"].cuda.current_stream(device).synchronize()
    return copies


def to_send(group: Group, values: Array) -> tuple[Array, int | None]:
    """Returns the array that an operation reads, and its CUDA stream if it stays on the GPU."""
    # An array whose rows are empty is sent as zeros, which are made on the host.
    if not (_stays_on_gpu(group, values) and all(getattr(values, "shape", ())[1:])):
        return readable_on_host(values), None
    return readable(values), stream_of(values)


def writable(out: Array) -> Array:
    """Returns an array with the memory of `out`, or raises if that may not be written."""
    _refuse_masked(out)
    if _is_a("torch", "Tensor", out):
        return _tensors.writable(out)
    if _library_of(out) in _IMMUTABLE_LIBRARIES:
        raise bad_input(f"a {type(out).__name__} cannot be written in place; pass a NumPy array")
    return out


def writable_dense(out: Array, *, on_host: bool) -> tuple[Array, Callable[[], Array]]:
    """Returns an array to write to, and a function that completes the write and returns `out`.

    A PyTorch tensor is written through a copy if it is unaligned or not row-major. With `on_host`,
    so is one on a GPU.
    """
    target = dense = writable(out)
    if _is_a("torch", "Tensor", target):
        dense = _tensors.aligned((target.cpu() if on_host else target).contiguous())

    def copy_back() -> Array:
        if dense is not target:
            target.copy_(dense)
        return out

    return dense, copy_back


def to_overwrite(
    group: Group, out: Array, *, on_any_gpu: bool = False
) -> tuple[Array, int | None, Callable[[], Array]]:
    """Like `writable_dense`, but leaves the array on its GPU if it can, and returns its stream.

    With `on_any_gpu`, a tensor on a GPU that distinit cannot use goes through host memory.
    """
    stays = _stays_on_gpu(group, out)
    if stays and on_any_gpu and _is_a("torch", "Tensor", out):
        own_ordinal = _core.context_of(group).gpus[0].ordinal
        stays = out.device.index == own_ordinal and _core.can_use_gpu(group)
    dense, copy_back = writable_dense(out, on_host=not stays)
    return dense, stream_of(dense) if stays else None, copy_back


def result_like(values: Array, stream: int | None, work: _core.Work) -> Callable[[], Array]:
    """Returns a function that fetches the result of `work`.

    The result is a tensor on the same device if `values` is a tensor, and else a NumPy array.
    """
    if not _is_a("torch", "Tensor", values):
        return lambda: work.result(as_tensor=False)
    if stream is not None:
        return functools.partial(result_on_gpu, work, values.dtype, values.device)
    device = values.device
    return lambda: work.result(as_tensor=True).to(device)


def result_on_gpu(work: _core.Work, dtype: object, device: object) -> Array:
    """Moves the result of `work` into a new PyTorch tensor, on PyTorch's current stream."""
    result = sys.modules["torch"].empty(work.result_shape(), dtype=dtype, device=device)
    work.move_result(result, stream_of(result))
    return result


def is_cuda_tensor(values: Array) -> bool:
    return _is_a("torch", "Tensor", values) and bool(values.is_cuda)


def is_on_gpu(values: Array) -> bool:
    if _is_a("torch", "Tensor", values):
        return bool(values.is_cuda)
    return hasattr(values, "__dlpack_device__") and values.__dlpack_device__()[0] in _DLPACK_CUDA


def stream_of(values: Array) -> int:
    """The CUDA stream on which a GPU array is ready. It is the default one, except in PyTorch."""
    if not _is_a("torch", "Tensor", values):
        return 0
    return int(sys.modules["torch"].cuda.current_stream(values.device).cuda_stream)


def as_this_caller(arrays: Sequence[Array]) -> Callable[[], AbstractContextManager[None]]:
    """Captures the caller's CUDA stream and inference mode, for later work on any thread."""
    tensors = [values for values in arrays if _is_a("torch", "Tensor", values)]
    return _tensors.as_this_caller(tensors) if tensors else nullcontext


def with_stream(tensors: Sequence[Array]) -> tuple[list[Array], int | None]:
    """The tensors, and the CUDA stream on which they are ready; None is the default stream."""
    on_gpu = [tensor for tensor in tensors if is_on_gpu(tensor)]
    if on_gpu and all(_is_a("torch", "Tensor", tensor) for tensor in on_gpu):
        return list(tensors), stream_of(on_gpu[0])
    # Only PyTorch must be told the stream, and TensorFlow refuses to be.
    return [
        tensor.__dlpack__(stream=_DLPACK_DEFAULT_STREAM) if is_cuda_tensor(tensor) else tensor
        for tensor in tensors
    ], None


def _stays_on_gpu(group: Group, values: Array) -> bool:
    if not (is_on_gpu(values) and _core.context_of(group).gpus):
        return False
    # If the plug-in cannot start, the operation says so on all ranks.
    return _core.built_with_cuda() or _core.can_use_gpu(group)


def _library_of(values: Array) -> str:
    return type(values).__module__.partition(".")[0]


def _is_a(module: str, name: str, value: object) -> bool:
    """Tests for the class `module.name`, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse_masked(values: Array) -> None:
    if _is_a("numpy.ma", "MaskedArray", values):
        raise bad_input("a masked array's mask would be ignored; pass its filled() values")
