"""The light trace: one line for each optimizer step, with its batches, gradients and weights."""

import atexit
import gc
import os
import sys
import time
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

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
        # An optimizer may call another.
        self._depth = 0
        self._names: dict[int, str] = {}
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._line: dict[str, Any] = {}
        self._process = 0
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)
        if log.SETTINGS["measures"]:
            self._watch_inputs()

    def add_batch(self, name: str, digest: int) -> None:
        self._line.setdefault("batches", {})[name] = digest

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        self._depth += 1
        if self._depth == 1 and optimizer not in self._known:
            self._known.add(optimizer)
            self._add("initial weights", self._parameters(optimizer))

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        # Only now, since Lightning runs the backward pass inside step().
        parameters = self._parameters(optimizer)
        gradients = {name: tensor.grad for name, tensor in parameters.items()}
        self._add("gradients", {name: part for name, part in gradients.items() if part is not None})
        self._add("weights", {name: parameters[name] for name in self._line["gradients"]})

        rank, size = _rank_and_size()
        if self._process != os.getpid():
            self._process = os.getpid()
            self._log.add({"rank": rank, "process": log.process_name()})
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
        if log.SETTINGS["measures"] and _rank_and_size()[0] == 0:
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
        if any(id(tensor) not in self._names for tensor in tensors):
            self._names = _names_in_modules() | self._names
        named: dict[str, torch.Tensor] = {}
        for index, tensor in enumerate(tensors):
            name = self._names.setdefault(id(tensor), f"parameter {index}")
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


def _names_in_modules() -> dict[int, str]:
    """From the largest module that holds each, apart from wrappers such as DDP."""
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
    whole = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in whole for child in module.children()}
    roots = [dict(module.named_parameters()) for module in whole if id(module) not in children]
    return {
        id(tensor): ".".join(
            part for part in name.split(".") if part not in ("module", "_orig_mod")
        )
        for parameters in sorted(roots, key=lambda names: (len(names), list(names)))
        for name, tensor in parameters.items()
    }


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
