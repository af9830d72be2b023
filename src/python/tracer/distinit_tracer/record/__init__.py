"""Records a script's optimizer steps and batches, and on request its operators."""

import contextlib
import os
import sys
from types import ModuleType

from distinit_tracer.record import imports, log


def start() -> None:
    # The second is the command that starts the script.
    if not log.SETTINGS or "distinit.__main__" in "".join(sys.orig_argv[2:3]):
        return
    # `check` compares the runs with this interpreter.
    log.mark("python", os.fsencode(sys.executable))
    imports.after_import({"torch": _attach}, guard=contextlib.nullcontext)


def _attach(torch: ModuleType) -> None:
    from distinit_tracer.record import generators, loaders, operators, steps

    log.mark("torch", b"")
    trace = operators.Trace() if log.SETTINGS["window"] else None
    loaders.attach(steps.Steps(trace), trace)
    if trace is None:
        return
    generators.watch_random()
    hooks: dict[str, imports.Hook] = {
        "numpy.random": generators.watch_numpy,
        # The compiler would try to compile the tracer.
        "torch._dynamo": lambda _: torch.compiler.set_stance("force_eager"),
    }
    for name in hooks.keys() & sys.modules.keys():
        hooks.pop(name)(sys.modules[name])
    imports.after_import(hooks, guard=contextlib.nullcontext)
