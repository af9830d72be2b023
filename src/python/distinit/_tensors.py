"""PyTorch's tensors, many kinds of which have no plain memory. This never imports PyTorch."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from distinit._errors import bad_input

Tensor: TypeAlias = Any


def readable(tensor: Tensor, role: str) -> Tensor:
    """Dense, aligned and in row-major order, on its own device."""
    require_values(tensor, role)
    return aligned(tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous())


def writable(tensor: Tensor) -> Tensor:
    """The same memory. Autograd counts it as changed, as after any operation in place."""
    torch = sys.modules["torch"]
    require_values(tensor, "the tensor")
    if tensor.is_conj() or tensor.is_neg() or tensor.layout != torch.strided:
        raise bad_input("cannot write into a sparse, conjugated or negated view; pass a clone")
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor.detach()


def aligned(tensor: Tensor) -> Tensor:
    """Weights that are mapped from a file may start at any byte."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def as_this_caller(
    tensors: Sequence[Tensor],
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    torch = sys.modules["torch"]
    is_inference = torch.is_inference_mode_enabled() or any(map(torch.is_inference, tensors))
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    stream = gpu and torch.cuda.current_stream(gpu)

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        """The stream that is current outside it then waits for what was queued inside."""
        with contextlib.ExitStack() as undo:
            if is_inference:
                undo.enter_context(torch.inference_mode())
            if gpu and (outer := torch.cuda.current_stream(gpu)) != stream:
                undo.callback(outer.wait_stream, stream)
                undo.enter_context(torch.cuda.stream(stream))
            yield

    return context


def is_plain(tensor: Tensor) -> bool:
    """Whether it has an element in ordinary memory. Quick, and False for any subclass."""
    torch = sys.modules["torch"]
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and tensor.layout == torch.strided and tensor.data_ptr() != 0


def require_values(tensor: Tensor, role: str) -> None:
    if problem := problem_with(tensor):
        raise bad_input(f"cannot use {role}: {problem}")


def problem_with(tensor: Tensor) -> str | None:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return "it is uninitialized; run the lazy module once first"
    if hasattr(tensor, "full_tensor"):
        return (
            "it is a DTensor, which is spread over ranks; pass its full_tensor(), taken on all"
            " ranks, or this rank's to_local(). GradientSum needs a module that is not sharded"
        )
    if tensor.is_meta:
        return "it is on the meta device, and has no values; load or initialize it first"
    if tensor.is_nested:
        return "it is nested; pass the tensors of its unbind()"
    if tensor.is_quantized:
        return "it is quantized; pass its dequantize() or int_repr()"
    if tensor.layout == torch.strided and not _has_memory(tensor):
        return (
            f"this {type(tensor).__name__} has no memory of its own, as when it is fake, sharded,"
            " freed or inside a torch.func transform; pass a plain tensor with its values"
        )
    return None


def _has_memory(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return True
    try:
        storage = tensor.untyped_storage()
        if storage.device.type == "meta" or storage.data_ptr() == 0:
            return False
    except RuntimeError:
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    return bool((last + 1) * tensor.element_size() <= storage.nbytes())
