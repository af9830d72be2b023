"""Writes the trace of one rank, as docs/formats.md describes it."""

import atexit
import gc
import math
import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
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
from distinit_tracer.record.operators import OperatorLog
from distinit_tracer.record.patches import around

# A step records the digests of at most this many samples, so that they fit in a line of a trace.
_MOST_SAMPLES = 1_000_000
_SECONDS_TO_WAIT_FOR_RANKS = 60


class StepRecorder:
    """Records the batches, gradients and weights of each step of any optimizer.

    A step's records wait in memory until the step ends. So a process that never steps, such as a
    loader's worker, writes no trace. With --steps, the recorder also ends the process.
    """

    def __init__(self, operator_log: OperatorLog | None) -> None:
        self._operator_log = operator_log
        self._log = log.Log("trace")
        self._step = 0
        self._names = WeakIdKeyDictionary()
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # The members of the step's records, by the tensor's role and then by its name.
        self._records: dict[str, dict[str, dict[str, Any]]] = {}
        self._samples: list[int] = []
        self._has_closure = False
        self._process = self._rank = self._size = 0
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)
        if log.SETTINGS["sketches"]:
            self._watch_inputs()

    def add_batch(self, name: str, digest: int) -> None:
        self._records.setdefault("batches", {})[name] = {"name": name, "digest": digest}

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
            if tensor.requires_grad or name in self._records["gradients"]
        }
        self._add("weights", trained)

        if self._process != os.getpid():
            self._begin_trace()
        groups = optimizer.param_groups if log.SETTINGS["sketches"] else []
        rates = _as_json([float(group.get("lr") or 0) for group in groups])
        self._write({"learning_rates": rates, "samples": self._samples[:_MOST_SAMPLES]})
        self._samples = []
        self._step += 1
        if self._operator_log is not None:
            self._operator_log.begin_step(self._step)
        if self._step == log.SETTINGS["steps"]:
            _stop(self._rank, self._size)

    def _begin_trace(self) -> None:
        self._process = os.getpid()
        self._rank, self._size = _rank_and_size()
        self._log.add(_header(self._rank, self._size))
        if self._operator_log is not None:
            log.write_file(f"process-of-rank-{self._rank}", log.process_name().encode())
        atexit.register(self._end, os.getpid())

    def _write(self, step_members: dict[str, Any] | None) -> None:
        """Writes the waiting records, followed by a `step` line if there are members for one."""
        records, self._records = self._records, {}
        # The copies guard against a loader's thread that adds a batch meanwhile.
        lines = [
            ("tensor", members) for role in [*records.values()] for members in [*role.values()]
        ]
        if step_members is not None:
            lines.append(("step", step_members))
        ranks = {"leaf": self._rank, "rank": self._rank}
        for call, (kind, members) in enumerate(lines):
            self._log.add({"type": kind, "step": self._step, "call": call, **ranks, **members})
        self._log.flush()

    def _add(self, role: str, tensors: dict[str, torch.Tensor]) -> None:
        records = self._records[role] = {}
        for name, tensor in tensors.items():
            records[name] = {"name": f"{role}/{name}", "digest": digest_of(tensor)}
            if log.SETTINGS["sketches"]:
                records[name]["sketch"] = _as_json(sketch_of(tensor))
        if self._operator_log is not None:
            self._operator_log.add_result(role, [tensors[name] for name in sorted(tensors)])

    def _end(self, process: int) -> None:
        if process != os.getpid():
            return
        # These batches were loaded after the last step.
        self._records = {"batches": self._records.get("batches", {})}
        self._write(None)
        # Gloo aborts the process if one of its threads still waits for the GIL when Python ends.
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
        depth = 0

        @around(torch.nn.Module, "_call_impl")
        def call_and_note(
            call: Callable[..., Any], module: torch.nn.Module, /, *arguments: Any, **options: Any
        ) -> Any:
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

    def _add_samples(self, inputs: list[torch.Tensor]) -> None:
        data = [part for part in inputs if part.dim() > 0 and part.grad_fn is None]
        if data and data[0].layout == torch.strided and len(self._samples) < _MOST_SAMPLES:
            self._samples += map(digest_of, max(data, key=torch.numel).detach().cpu())


def _header(rank: int, size: int) -> dict[str, Any]:
    group = {
        "ranks": str(rank),
        "libraries": {"program": "python", "PyTorch": str(torch.__version__)},
        "variables": {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "random")},
    }
    # QEMU changes /proc/self/exe to the emulated program, but not this link.
    program = Path("/proc/thread-self/exe").readlink().name
    return {
        "type": "header",
        "format": 2,
        "writer": "tracer",
        "sketches": log.SETTINGS["sketches"],
        "ranks": max(size, rank + 1),
        "layout": str(size),
        "options": {},
        "groups": [group | ({"hardware": {"emulator": program}} if "qemu-" in program else {})],
    }


def _as_json(numbers: list[float]) -> list[float | None]:
    """JSON has no NaN or infinity, so they become null."""
    return [number if math.isfinite(number) else None for number in numbers]


def _is_nested() -> bool:
    """Whether one optimizer's step() has called another's.

    This looks at the stack, because a step that raises would leave a depth counter wrong.
    """
    step = sys._getframe(2)
    return any(frame.f_code is step.f_code for frame, _ in traceback.walk_stack(step.f_back))


def _gradients_of(parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None}


def _names_in_modules() -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters of all live modules, with their names. The largest module comes first.

    The prefixes that DDP and torch.compile add to a name are removed.
    """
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
    """Ends the process at once. A script could catch an exception, and go on to save or to wait."""
    log.write_file(f"stopped-{rank}", b"")
    # A rank that is still in this step's sum needs our connections.
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_RANKS
    for other in range(size):
        while not (log.FOLDER / f"stopped-{other}").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    # A loader's workers would keep the launcher waiting. PyTorch must not raise when we kill them.
    torch.utils.data._utils.signal_handling._error_if_any_worker_fails = lambda: None
    for child in sys.modules["multiprocessing"].active_children():
        child.kill()
    os._exit(0)
