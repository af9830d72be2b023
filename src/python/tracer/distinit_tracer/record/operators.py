"""Logs every operator from start-up through the first step, and in the step that differs.

Each event names the storages that it read and wrote, so that `origin` can follow a difference back.
"""

import atexit
import contextlib
import functools
import itertools
import json
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distinit_tracer.record import generators, log
from distinit_tracer.record.digests import digest_of, parts_of, tensors_in
from distinit_tracer.record.patches import around

Event = dict[str, Any]

# The limit applies up to the end of the first step, and again in the step that differs. It bounds
# the size of the log, and the memory needed to read it.
_MOST_EVENTS = 500_000
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_OVERWRITERS = ("copy_", "fill_", "zero_", "set_", "resize_", "_foreach_copy_", "_foreach_zero_")
_PLAIN = (int, float, complex, str, torch.dtype, type(None))


@dataclass(frozen=True)
class _Operator:
    name: str
    kind: str
    # The position and the name of each argument that the operator writes to.
    written: tuple[tuple[int, str], ...]
    reads_what_it_writes: bool


class OperatorLog:
    """Sees every operator through a dispatch mode, and logs those inside the window as events.

    The `kind` of an event is one of these:
    kernel, random, view, allocation, collective: an operator of the main thread.
    thread, thread write: an operator of another thread, which made a tensor or wrote to one.
    store: a write from outside the window, which is logged when its storage is next used.
    batch, result: a batch, or a step's gradients or weights, as the trace has them too.
    facts: the states of the global generators, and the user's source files.
    """

    def __init__(self) -> None:
        self._log = log.Log("operators")
        self._step = 0
        self._events_left = _MOST_EVENTS
        self._is_on = True
        self._loading: list[Event] | None = None
        self._storages = itertools.count()
        self._forward_sites: dict[int, log.Site] = {}
        self._mode = _Mode(self, is_in_thread=False)
        self._mode.__enter__()
        self._follow_threads()
        # What differs may be a batch that comes after the last step.
        atexit.register(self.begin_step, -1)

    def begin_step(self, step: int) -> None:
        if self._is_on:
            self._log.add({"kind": "facts", **_facts()})
            self._log.flush()
        self._step, self._events_left = step, _MOST_EVENTS
        self._is_on = step == log.SETTINGS["window"]["step"]
        self._forward_sites.clear()

    def add_result(self, name: str, tensors: list[torch.Tensor]) -> None:
        if self._is_on:
            self._log.add(self._event("result", name, reads=self._accesses(tensors)))

    def add_batch(self, name: str, digest: int, tensors: list[torch.Tensor], sites: Event) -> None:
        if self._is_on:
            event = self._event("batch", name, writes=self._accesses(tensors))
            self._log.add({**event, "digest": digest, "sites": sites})

    @contextlib.contextmanager
    def loading(self, *, is_traced: bool) -> Iterator[list[Event] | None]:
        """Collects the events of loading one batch.

        Workers load ahead of the steps, so these events go to a file of their own, which is named
        after the batch's digest.
        """
        before = self._is_on, self._loading
        self._is_on, self._loading = (
            is_traced,
            [{"kind": "facts", **_facts()}] if is_traced else None,
        )
        try:
            yield self._loading
        finally:
            self._is_on, self._loading = before

    def save_loading(
        self, events: list[Event], digest: int, tensors: list[torch.Tensor], facts: Event
    ) -> None:
        events[0].update(facts, unseeded=generators.facts()["unseeded"])
        events.append({**self._event("result", "batch", self._accesses(tensors)), "site": None})
        log.write_file(f"batch-{digest}.jsonl", "\n".join(map(json.dumps, events)).encode())

    def run(self, function: Any, arguments: Any, options: Any, is_in_thread: bool) -> Any:
        operator = _describe(function)
        written = tensors_in(
            [
                arguments[at] if at < len(arguments) else options.get(name)
                for at, name in operator.written
            ]
        )
        if not self._is_on or self._events_left <= 0:
            # A later step may read what this one stores, as from a replay buffer.
            for storage in map(_storage_of, written):
                if storage is not None:
                    storage._distinit_store = operator.name, log.users_site()
            return function(*arguments, **options)
        parts = list(parts_of([arguments, options]))
        inputs = [part for part in parts if isinstance(part, torch.Tensor)]
        if operator.kind == "collective":
            written, inputs = inputs, [] if _receives_only(operator, arguments) else inputs
        elif not operator.reads_what_it_writes:
            inputs = [part for part in inputs if not any(part is other for other in written)]
        # The inputs' digests are taken before the call, which may change them.
        is_read = not is_in_thread and operator.kind not in ("view", "allocation")
        reads = self._accesses(inputs) if is_read else []

        result = function(*arguments, **options)

        outputs = written or tensors_in(result)
        if operator.kind == "allocation":
            _fill_new_memory(outputs)
        kind = ("thread write" if written else "thread") if is_in_thread else operator.kind
        if is_in_thread and operator.kind == "view":
            return result
        is_final = kind not in ("view", "collective", "allocation") and not is_in_thread
        event = self._event(
            kind, operator.name, reads, self._accesses(outputs, has_digest=is_final)
        )
        event["arguments"] = zlib.crc32(
            repr([part for part in parts if isinstance(part, _PLAIN)]).encode()
        )
        self._events_left -= 1
        self._add(event)
        return result

    def _add(self, event: Event) -> None:
        if self._loading is not None:
            self._loading.append(event)
        else:
            self._log.add(event)

    def _event(self, kind: str, name: str, reads: Any = (), writes: Any = ()) -> Event:
        event = {"kind": kind, "name": name, "step": self._step, "site": self._site()}
        return {**event, "reads": reads, "writes": writes}

    def _site(self) -> log.Site:
        """The user's current line. A built-in backward operator gets its forward call's line."""
        node = torch._C._current_autograd_node()
        if node is None:
            site = log.users_site()
            self._forward_sites.setdefault(torch.autograd._get_sequence_nr() - 1, site)
            return site
        site = log.users_site(within="_engine_run_backward")
        return site or self._forward_sites.get(node._sequence_nr()) or log.users_site()

    def _accesses(self, tensors: list[torch.Tensor], *, has_digest: bool = True) -> list[Any]:
        """Each tensor's storage, whether the tensor covers it, and its digest."""
        accesses = []
        for tensor in tensors:
            name, is_whole = "", False
            if (storage := _storage_of(tensor)) is not None:
                # Addresses are reused, so each storage gets a name. A forked worker inherits them.
                name = getattr(storage, "_distinit_name", "")
                name = storage._distinit_name = name or f"{os.getpid()}.{next(self._storages)}"
                is_whole = tensor.nbytes >= storage.nbytes()
                if store := vars(storage).pop("_distinit_store", None):
                    event = self._event("store", store[0], writes=[(name, False, None)])
                    self._add({**event, "site": store[1]})
            accesses.append((name, is_whole, digest_of(tensor) if has_digest else None))
        return accesses

    def _follow_threads(self) -> None:
        """A dispatch mode applies to one thread only, so each new thread must enter it too."""
        mode = _Mode(self, is_in_thread=True)

        @around(threading.Thread, "_bootstrap_inner")
        def begin_traced(begin: Callable[..., None], thread: threading.Thread) -> None:
            torch._C._push_on_torch_dispatch_stack(mode)
            try:
                begin(thread)
            finally:
                torch._C._pop_torch_dispatch_stack(None)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, operator_log: OperatorLog, *, is_in_thread: bool) -> None:
        super().__init__()
        self._operator_log = operator_log
        self._is_in_thread = is_in_thread

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """With the default of True, PyTorch would import its compiler at the first operator."""
        return False

    def __torch_dispatch__(
        self, function: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return self._operator_log.run(function, arguments, options or {}, self._is_in_thread)


@functools.cache
def _describe(function: Any) -> _Operator:
    if not hasattr(function, "_schema"):
        return _Operator(str(function), "kernel", (), True)
    space, _, name = function._schema.name.partition("::")
    written = tuple(
        (index, argument.name)
        for index, argument in enumerate(function._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    is_random = torch.Tag.nondeterministic_seeded in function.tags
    if "c10d" in space:
        kind = "view" if name.startswith(("wait", "_wrap")) else "collective"
    elif name in _ALLOCATORS:
        kind = "allocation"
    elif (function.is_view and name != "lift_fresh") or torch.Tag.inplace_view in function.tags:
        kind = "view"
    else:
        kind = "random" if is_random else "kernel"
    is_out = bool(written) and function._schema.arguments[written[0][0]].kwarg_only
    overwrites = name in _OVERWRITERS or is_random or is_out
    return _Operator(f"{space}.{name}", kind, written, not overwrites)


def _storage_of(tensor: torch.Tensor) -> Any:
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if is_plain and torch._C._has_storage(tensor) else None


def _receives_only(operator: _Operator, arguments: Any) -> bool:
    is_broadcast = operator.name == "c10d.broadcast_"
    return operator.name.startswith("c10d.recv") or (
        is_broadcast and arguments[2] != torch.distributed.get_rank()  # Argument 2 is the root.
    )


def _fill_new_memory(tensors: list[torch.Tensor]) -> None:
    """One run fills with 0 and the other with 1, so that reading uninitialized memory always shows.

    Both values are harmless as indices.
    """
    for tensor in tensors:
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta:
            with contextlib.suppress(RuntimeError):  # Some types cannot be filled.
                tensor.fill_(log.SETTINGS["window"]["filling"])


def _facts() -> Event:
    modules = list(sys.modules.values())
    files = {str(getattr(module, "__dict__", {}).get("__file__")) for module in modules}
    users_files = sorted(file for file in files if file.endswith(".py") and log.is_users(file))
    return {**generators.facts(), "files": users_files}
