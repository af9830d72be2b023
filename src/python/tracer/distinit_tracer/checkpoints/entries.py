"""Flattens the graph of a file into entries, each of which is a tensor or another value."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from distinit_tracer.files import formats, safetensors_format, torch_format
from distinit_tracer.files.graphs import text_of
from distinit_tracer.files.values import Object, Tensor

# The keys that lead to an entry, such as ("state", "0", "exp_avg").
Name = tuple[str, ...]
Entries = dict[Name, Any]

SCALARS = (str, bytes, int, float)
_DICTIONARIES = ("collections.OrderedDict", "collections.defaultdict")
# With PyTorch's names for its types, a safetensors file can be compared with one of torch.save.
_SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def entries_of(saved: Any) -> Entries:
    """Opens dictionaries, lists and tuples. Any other object stays one entry."""
    entries: Entries = {}
    enclosing: set[int] = set()

    def add(name: Name, value: Any) -> None:
        # A container may hold itself.
        members = None if id(value) in enclosing else _members_of(value)
        if members is None:
            # Two keys may have one text, as 0 and "0" do.
            while name in entries:
                name = (*name, "(again)")
            entries[name] = tensor_in(value) or value
            return
        enclosing.add(id(value))
        for key, member in members:
            add((*name, _text_of_key(key)), member)
        enclosing.remove(id(value))

    add((), saved)
    return entries


def content_of(graph: Any) -> Any:
    """Returns what the program has saved, without the container that its format puts around it."""
    match graph:
        case Object(kind=torch_format.ARCHIVE_KIND | torch_format.LEGACY_KIND):
            return graph.arguments[0]
        case Object(kind=formats.ZIP_KIND):
            return graph.named
        case Object(kind=safetensors_format.FILE_KIND):
            tensors = {name: _with_torch_type(value) for name, value in graph.named.items()}
            return tensors | {"__metadata__": graph.named["__metadata__"].named}
    return graph


def tensor_in(value: Any) -> Tensor | None:
    """Returns the tensor or array that `value` would make, if it holds nothing else."""
    match value:
        case Tensor():
            return value
        case Object(kind=kind, arguments=[Tensor() as tensor, *further]):
            # A dictionary among the further arguments marks a lazily conjugated or negated view.
            is_plain = not any(isinstance(argument, dict) and argument for argument in further)
            if is_plain and (kind in torch_format.TENSOR_FUNCTIONS or kind.startswith("numpy.")):
                return tensor
        case Object(kind=kind, states=[Tensor() as array, _]) if kind.startswith("numpy."):
            return array
        case Object(kind="torch._utils._rebuild_parameter", arguments=[inner, *_]):
            return tensor_in(inner)
        case Object(kind=torch_format.SUBCLASS_FUNCTION, arguments=[inner, _, state]) if not state:
            return tensor_in(inner)
    return None


def _members_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple)):
        # A list of numbers stays one entry, because a sampler's may have millions.
        is_flat = value and all(isinstance(member, SCALARS) for member in value)
        return None if is_flat else enumerate(value)
    if isinstance(value, Object) and value.kind in _DICTIONARIES:
        # Python 2 passed an OrderedDict its items as an argument.
        has_items_as_argument = any(isinstance(argument, list) for argument in value.arguments)
        return None if has_items_as_argument else value.entries.items()
    return None


def _text_of_key(key: Any) -> str:
    return str(key) if isinstance(key, SCALARS) else text_of(key)


def _with_torch_type(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype.name in _SAFETENSORS_TYPES:
        return replace(value, dtype=replace(value.dtype, name=_SAFETENSORS_TYPES[value.dtype.name]))
    return value
