"""The light trace: one line for each optimizer step, with its batches, gradients and weights."""

import atexit
import gc
import os
import sys
import time
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from distinit_tracer.record import log
from distinit_tracer.record.digests import digest_of, sketch_of, tensors_in
from distinit_tracer.record.operators import Trace

_MOST_SAMPLES = 100_000
_SECONDS_TO_WAIT_FOR_RANKS = 60


class Steps:
    def __init__(self, trace: Trace | None) -> None:
        self._trace = trace
        self._log = log.Log("steps")
        self._step = 0
        self._names = WeakIdKeyDictionary()
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._line: dict[str, Any] = {}
        self._has_closure = False
        self._process = 0
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)
        if log.SETTINGS["measures"]:
            self._watch_inputs()

    def add_batch(self, name: str, digest: int) -> None:
        self._line.setdefault("batches", {})[name] = digest

    def _before(self, optimizer: Optimizer, arguments: Any, options: Any) -> None:
        if _is_nested():
            return
        parameters = self._parameters(optimizer)
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._add("initial weights", parameters)
        # A closure, such as Lightning's, runs the backward pass inside step().
        self._has_closure = any(map(callable, [*arguments[1:], *options.values()]))
        if not self._has_closure:
            self._add("gradients", _gradients_of(parameters))

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if _is_nested():
            return
        parameters = self._parameters(optimizer)
        if self._has_closure:
            self._add("gradients", _gradients_of(parameters))
        trained = {
            name: tensor
            for name, tensor in parameters.items()
            if tensor.requires_grad or name in self._line["gradients"]
        }
        self._add("weights", trained)
        if log.SETTINGS["measures"]:
            self._line["rates"] = [float(group.get("lr") or 0) for group in optimizer.param_groups]

        rank, size = _rank_and_size()
        if self._process != os.getpid():
            self._process = os.getpid()
            self._log.add({"rank": rank, "process": log.process_name()})
            # QEMU leaves this link as the kernel has it.
            if not Path("/proc/thread-self/exe").readlink().name.startswith("qemu-"):
                log.mark("native", b"")
            atexit.register(self._end, os.getpid())
        self._log.add(self._line)
        self._log.flush()
        self._line = {}
        self._step += 1
        if self._trace is not None:
            self._trace.begin_step(self._step)
        if self._step == log.SETTINGS["steps"]:
            _stop(rank, size)

    def _add(self, kind: str, tensors: dict[str, torch.Tensor]) -> None:
        self._line[kind] = {name: digest_of(tensor) for name, tensor in tensors.items()}
        if log.SETTINGS["measures"]:
            sketches = self._line.setdefault("sketches", {})
            sketches[kind] = {name: sketch_of(tensor) for name, tensor in tensors.items()}
        if self._trace is not None:
            self._trace.add_result(kind, [tensors[name] for name in sorted(tensors)])

    def _end(self, process: int) -> None:
        if process != os.getpid():
            return
        # These were read after the last step.
        if "batches" in self._line:
            self._log.add({"batches": self._line["batches"]})
            self._log.flush()
        # A thread of Gloo's that still wants the GIL when Python ends aborts the process.
        time.sleep(0.1)

    def _parameters(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if any(tensor not in self._names for tensor in tensors):
            for name, tensor in _names_in_modules():
                self._names.setdefault(tensor, name)
        named: dict[str, torch.Tensor] = {}
        for index, tensor in enumerate(tensors):
            name = self._names.setdefault(tensor, f"parameter {index}")
            named[f"{name} ({index})" if name in named else name] = tensor
        return named

    def _watch_inputs(self) -> None:
        """The samples of a step are the rows that its outermost module is called with."""
        call, depth = torch.nn.Module._call_impl, 0

        def call_and_note(module: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
            nonlocal depth
            if torch.compiler.is_compiling():
                return call(module, *arguments, **options)
            is_training = torch.is_grad_enabled() and depth == 0
            if is_training and next(module.parameters(), None) is not None:
                self._add_samples(tensors_in([arguments, options]))
            depth += 1
            try:
                return call(module, *arguments, **options)
            finally:
                depth -= 1

        torch.nn.Module._call_impl = call_and_note

    def _add_samples(self, inputs: list[torch.Tensor]) -> None:
        data = [part for part in inputs if part.dim() > 0 and part.grad_fn is None]
        samples = self._line.setdefault("samples", [])
        if data and data[0].layout == torch.strided and len(samples) < _MOST_SAMPLES:
            samples += map(digest_of, max(data, key=torch.numel).detach().cpu())


def _is_nested() -> bool:
    """An optimizer may call another. A counter would be left wrong by a step that raises."""
    step = sys._getframe(2)
    return any(frame.f_code is step.f_code for frame, _ in traceback.walk_stack(step.f_back))


def _gradients_of(parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None}


def _names_in_modules() -> Iterator[tuple[str, torch.Tensor]]:
    """Those in the largest module first, without what wrappers such as DDP add."""
    gc.collect()
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
    whole = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in whole for child in module.children()}
    roots = [dict(module.named_parameters()) for module in whole if id(module) not in children]
    for parameters in sorted(roots, key=lambda names: (-len(names), list(names))):
        for name, tensor in parameters.items():
            parts = (part for part in name.split(".") if part not in ("module", "_orig_mod"))
            yield ".".join(parts), tensor


def _rank_and_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _stop(rank: int, size: int) -> None:
    """An exception would let the script go on, to save or to wait for ranks that have gone."""
    log.mark(f"stopped-{rank}", b"")
    # A rank that is still in this step's sum needs our connections.
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_RANKS
    for other in range(size):
        while not (log.FOLDER / f"stopped-{other}").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    # A loader's workers would keep the launcher waiting, and their end must not raise here.
    torch.utils.data._utils.signal_handling._error_if_any_worker_fails = lambda: None
    for child in sys.modules["multiprocessing"].active_children():
        child.kill()
    os._exit(0)
