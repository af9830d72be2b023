"""Records a script's optimizer steps and batches, and on request its operators."""

import contextlib
import os
import sys
from types import ModuleType

from distinit_tracer.record import imports, log


def start() -> None:
    if not log.SETTINGS:
        return
    # `check` compares the runs with this interpreter.
    log.mark("python", os.fsencode(sys.executable))
    imports.after_import({"torch": _attach}, guard=contextlib.nullcontext)


def _attach(_torch: ModuleType) -> None:
    from distinit_tracer.record import loaders, operators, steps

    log.mark("torch", b"")
    trace = operators.Trace() if log.SETTINGS["window"] else None
    loaders.attach(steps.Steps(trace), trace)
