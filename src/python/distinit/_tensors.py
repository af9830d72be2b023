"""Checks and prepares PyTorch tensors, many kinds of which have no ordinary memory.

This file never imports PyTorch. It is only called with a tensor, so PyTorch is loaded already.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from distinit._errors import bad_input

Tensor: TypeAlias = Any


def readable(tensor: Tensor, role: str) -> Tensor:
    """Returns the values dense, aligned and in row-major order, on their own device."""
    require_values(tensor, role)
    return aligned(tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous())


def writable(tensor: Tensor) -> Tensor:
    """Returns a tensor with the same memory, and tells autograd that it has changed."""
    torch = sys.modules["torch"]
    require_values(tensor, "the tensor")
    if tensor.is_conj() or tensor.is_neg() or tensor.layout != torch.strided:
        raise bad_input("cannot write into a sparse, conjugated or negated view; pass a clone")
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor.detach()


def aligned(tensor: Tensor) -> Tensor:
    """Copies a tensor that is not aligned, as weights that are mapped from a file may be."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def as_this_caller(
    tensors: Sequence[Tensor],
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Captures the caller's CUDA stream and inference mode, as a context to enter later."""
    torch = sys.modules["torch"]
    is_inference = torch.is_inference_mode_enabled() or any(map(torch.is_inference, tensors))
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    stream = gpu and torch.cuda.current_stream(gpu)

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        """When the block ends, the outer stream waits for the work that was queued inside."""
        with contextlib.ExitStack() as undo:
            if is_inference:
                undo.enter_context(torch.inference_mode())
            if gpu and (outer := torch.cuda.current_stream(gpu)) != stream:
                undo.callback(outer.wait_stream, stream)
                undo.enter_context(torch.cuda.stream(stream))
            yield

    return context


def is_plain(tensor: Tensor) -> bool:
    """A quick test for a strided tensor that has memory. It is False for any subclass."""
    torch = sys.modules["torch"]
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and tensor.layout == torch.strided and tensor.data_ptr() != 0


def has_plain_values(tensor: Tensor) -> bool:
    """Whether the tensor's values lie in ordinary strided memory."""
    # The usual tensor is accepted without the slower `problem_with`.
    is_dense = is_plain(tensor) and not (tensor.is_nested or tensor.is_quantized)
    if is_dense and tensor.storage_offset() == 0:
        return True
    return problem_with(tensor) is None and tensor.layout == sys.modules["torch"].strided


def require_values(tensor: Tensor, role: str) -> None:
    if problem := problem_with(tensor):
        raise bad_input(f"cannot use {role}: {problem}")


def problem_with(tensor: Tensor) -> str | None:
    """Says why the tensor's values cannot be read, and what to do. None if they can."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return "it is uninitialized; run the lazy module once first"
    if hasattr(tensor, "full_tensor"):
        return (
            "it is a DTensor, which is spread over ranks; pass its full_tensor(), taken on all"
            " ranks, or this rank's to_local(). To train a sharded model, apply FSDP2's fully_shard"
            " before you make the GradientSum; tensor parallelism by DTensor is not supported"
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
