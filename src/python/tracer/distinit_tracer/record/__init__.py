"""Runs inside the user's script, and records its batches and optimizer steps as a trace.

While `check` searches for the origin of a difference, it also records every operator.
"""

import os
import sys
from types import ModuleType

from distinit_tracer.record import log
from distinit_tracer.record.patches import when_imported


def start() -> None:
    # The `distinit exec` that starts the script may itself be a Python process.
    is_distinit_command = "distinit.__main__" in "".join(sys.orig_argv[2:3])
    if not log.SETTINGS or is_distinit_command:
        return
    # `check` uses this interpreter to find the origin and to compare files of tensors.
    log.write_file("python", os.fsencode(sys.executable))
    when_imported("torch", _attach)


def _attach(torch: ModuleType) -> None:
    from distinit_tracer.record import generators, loaders, operators, steps

    log.write_file("torch", b"")
    operator_log = operators.OperatorLog() if log.SETTINGS["window"] else None
    loaders.attach(steps.StepRecorder(operator_log), operator_log)
    if operator_log is None:
        return
    generators.watch_random()
    when_imported("numpy.random", generators.watch_numpy)
    # The compiler would try to compile the tracer.
    when_imported("torch._dynamo", lambda _: torch.compiler.set_stance("force_eager"))
