"""The Python side of the option `portable`, which gives the same bits on all kinds of CPU.

NumPy and PyTorch choose their kernels from environment variables as they are imported. If the
script has imported them before `init()`, Python must restart with those variables set. `CHECKS` has
a function for each module, which runs once that module has been imported.
"""

import sys
import warnings
from collections.abc import Callable
from types import ModuleType

from distinit import _core, _log, _restart, _strict
from distinit._core import Context
from distinit._errors import bad_input

_imported_too_early: list[str] | None = None


def note_imports() -> None:
    """Records which of PyTorch and NumPy were imported before the first `init()`."""
    global _imported_too_early
    if _imported_too_early is None:
        _imported_too_early = [name for name in ("torch", "numpy") if sys.modules.get(name)]


def variables_for_restart() -> dict[bytes, bytes]:
    return _core.portable_variables(_restart.first_environment()) if _imported_too_early else {}


def prepare() -> None:
    """Raises if a restart was needed and has not happened.

    It raises even on a CPU where that would do no harm, so that a script runs on all or none.
    """
    # This variable lists the feature names of several NumPy versions, and each version warns of the
    # names that it does not know.
    warnings.filterwarnings("ignore", ".*NPY_DISABLE_CPU_FEATURES", ImportWarning)
    if _imported_too_early and variables_for_restart():
        raise bad_input(
            f"portable comes too late: {_imported_too_early[0]} is imported already, and Python was"
            f" not restarted, because {_restart.reason_not_restarted}. Call"
            " distinit.init(portable=True) before that import, or start with: distinit exec"
            " --mpi-program --portable -- python ..."
        )


def _check_numpy(_dist: Context, _numpy: ModuleType) -> None:
    _core.make_process_portable()
    modules = (sys.modules.get(f"numpy.{core}._multiarray_umath") for core in ("_core", "core"))
    kernels = next(filter(None, modules))
    names = (*kernels.__cpu_baseline__, *kernels.__cpu_dispatch__)
    wider = (name for name in names if name.startswith(("AVX512", "AVX10", "X86_V4", "X86_V5")))
    if used := [name for name in wider if kernels.__cpu_features__.get(name)]:
        raise bad_input(
            f"portable mode is not available: NumPy still uses its kernels for {', '.join(used)};"
            " leave NPY_DISABLE_CPU_FEATURES as distinit sets it, and use a NumPy from PyPI"
        )


def _not_covered(what: str) -> str:
    return (
        f"portable does not cover {what}, whose results on the CPU may depend on its kind; see"
        " whether they do with: distinit check --cpus native,Haswell"
    )


CHECKS: dict[str, Callable[[Context, ModuleType], None]] = {
    "numpy": _check_numpy,
    "torch": lambda *_: _core.make_process_portable(),
    # These only warn, since other packages import them without computing anything.
    "jax": lambda *_: _log.warn(_not_covered("JAX")),
    "tensorflow": lambda *_: _log.warn(_not_covered("TensorFlow")),
    # PyTorch imports this when it first generates code for the CPU.
    "torch._inductor.codegen.cpp": lambda dist, _: _strict.refuse(
        dist, _not_covered("torch.compile")
    ),
}
