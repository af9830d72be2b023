"""Brings arrays and tensors into the form that the extension reads, copying only where it must.

The extension checks what it gets once more, and refuses whatever it would misread.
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

        # TensorFlow's DLPack takes no device, and CuPy converts in no other way.
        is_immutable = _library_of(values) in _IMMUTABLE
        return readable(
            numpy.asarray(values) if is_immutable else numpy.from_dlpack(values, device="cpu")
        )
    return values


def all_readable_on_host(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """By name. Tensors on a GPU go to pinned memory one after another, and are waited for once."""
    copies, devices = {}, set()
    for name, values in arrays.items():
        role = f"the tensor {name!r}"
        if _is_a("torch", "Tensor", values) and values.is_cuda:
            copies[name] = readable(values, role).to("cpu", non_blocking=True)
            devices.add(values.device)
        else:
            copies[name] = readable_on_host(values, role)
    for device in devices:
        sys.modules["torch"].cuda.current_stream(device).synchronize()
    return copies


def to_send(group: Group, values: Array) -> tuple[Array, int | None]:
    """What an operation reads, and its stream if it stays on the GPU."""
    # Rows without elements travel as zeros, which are made on the host.
    if not (_stays_on_gpu(group, values) and all(getattr(values, "shape", ())[1:])):
        return readable_on_host(values), None
    return readable(values), stream_of(values)


def writable(out: Array) -> Array:
    """The same memory as `out`."""
    _refuse_masked(out)
    if _is_a("torch", "Tensor", out):
        return _tensors.writable(out)
    # Their DLPack does not say that they are read-only.
    if _library_of(out) in _IMMUTABLE:
        raise bad_input(f"a {type(out).__name__} cannot be written in place; pass a NumPy array")
    return out


def writable_on_host(out: Array) -> tuple[Array, Callable[[], Array]]:
    """What to write to, and a function to call afterwards, which returns `out`.

    A PyTorch tensor on a GPU, unaligned or in another order is written through a copy.
    """
    return _writable_dense(out, on_host=True)


def to_overwrite(
    group: Group, out: Array, *, on_any_gpu: bool = False
) -> tuple[Array, int | None, Callable[[], Array]]:
    """The same for an operation, with the stream of an array that stays on the GPU.

    With `on_any_gpu`, a tensor goes through the host unless distinit can work on its GPU.
    """
    stays = _stays_on_gpu(group, out)
    if stays and on_any_gpu and _is_a("torch", "Tensor", out):
        own = _core.context_of(group).gpus[0].ordinal
        stays = out.device.index == own and _core.can_use_gpu(group)
    dense, copy_back = _writable_dense(out, on_host=not stays)
    return dense, stream_of(dense) if stays else None, copy_back


def _writable_dense(out: Array, *, on_host: bool) -> tuple[Array, Callable[[], Array]]:
    target = dense = writable(out)
    if _is_a("torch", "Tensor", target):
        dense = _tensors.aligned((target.cpu() if on_host else target).contiguous())

    def copy_back() -> Array:
        if dense is not target:
            target.copy_(dense)
        return out

    return dense, copy_back


def result_like(values: Array, stream: int | None, work: _core.Work) -> Callable[[], Array]:
    """Fetches `work`'s result: as a tensor on the same device for a tensor, else for NumPy."""
    if not _is_a("torch", "Tensor", values):
        return lambda: work.result(False)
    if stream is not None:
        return functools.partial(result_on_gpu, work, values.dtype, values.device)
    device = values.device
    return lambda: work.result(True).to(device)


def result_on_gpu(work: _core.Work, dtype: object, device: object) -> Array:
    """In PyTorch's own memory, for its current stream."""
    result = sys.modules["torch"].empty(work.result_shape(), dtype=dtype, device=device)
    work.move_result(result, stream_of(result))
    return result


def is_on_gpu(values: Array) -> bool:
    if _is_a("torch", "Tensor", values):
        return bool(values.is_cuda)
    return hasattr(values, "__dlpack_device__") and values.__dlpack_device__()[0] in _DLPACK_CUDA


def stream_of(values: Array) -> int:
    """That on which an array of a GPU is ready. DLPack makes any other ready on the default one."""
    if not _is_a("torch", "Tensor", values):
        return 0
    return int(sys.modules["torch"].cuda.current_stream(values.device).cuda_stream)


def as_this_caller(arrays: Sequence[Array]) -> Callable[[], AbstractContextManager[None]]:
    """For later work on PyTorch's tensors, on any thread: with this caller's stream and mode."""
    tensors = [values for values in arrays if _is_a("torch", "Tensor", values)]
    return _tensors.as_this_caller(tensors) if tensors else nullcontext


def with_stream(tensors: Sequence[Array]) -> tuple[list[Array], int | None]:
    """The tensors, and the CUDA stream on which they are ready; None is the default stream."""
    on_gpu = [tensor for tensor in tensors if is_on_gpu(tensor)]
    if on_gpu and all(_is_a("torch", "Tensor", tensor) for tensor in on_gpu):
        return list(tensors), stream_of(on_gpu[0])
    # Only PyTorch must be told the stream, and TensorFlow refuses to be.
    return [
        tensor.__dlpack__(stream=_DLPACK_DEFAULT_STREAM)
        if _is_a("torch", "Tensor", tensor) and tensor.is_cuda
        else tensor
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
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse_masked(values: Array) -> None:
    if _is_a("numpy.ma", "MaskedArray", values):
        raise bad_input("a masked array's mask would be ignored; pass its filled() values")
