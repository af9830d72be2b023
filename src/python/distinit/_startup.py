"""`init()` and its variants, which start the C++ library and then configure Python.

`init` is the user's call. `init_unless_done` serves the adapters, and `init_for_script` serves
Horovod and the back end. A worker is a child process of `multiprocessing`, such as a loader's,
which gets a copy of its parent's context and starts no MPI.
"""

import functools
import math
import os
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, TypedDict

from distinit import _core, _frameworks, _hash_seed, _log, _portable, _restart
from distinit._core import Context
from distinit._errors import FailureReporter, bad_input, printable
from distinit._patching import wrap

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    """The arguments of `init()`. None is unset, and each may also be text, as in a flag."""

    seed: int | None
    seed_derivation: Literal["offset", "hashed", "shared"] | None
    deterministic: bool | None
    gpus: int | str | Sequence[int | str] | None
    gpus_per_rank: int | None
    gpu_overflow: Literal["hide-rank", "hide-host", "share", "error"] | None
    gpu_visibility: Literal["narrow", "select"] | None
    gpu_memory_limit: int | str | None
    gpu_memory_growth: bool | None
    allow_parallel_threads: bool | None
    intra_op_threads: int | None
    inter_op_threads: int | None
    bind: Literal["none", "cores"] | None
    init_timeout: float | str | timedelta | None
    collective_timeout: float | str | timedelta | None
    trace: str | os.PathLike[str] | None
    log_level: Literal["debug", "info", "warn", "error", "off"] | None
    tf32: bool | None
    stop_signals: str | int | Sequence[str | int] | None
    portable: bool | None
    strict: bool | None
    spot_check: int | None
    exclude_gpus: str | Sequence[str] | None


# The default of collective_timeout, and of PyTorch, Transformers and Lightning.
_DEFAULT_TIMEOUT_SECONDS = 1800
# The longest timeout that the option accepts.
_LONGEST_TIMEOUT_SECONDS = 1e9

_lock = threading.RLock()
_context: Context | None = None
# Whether the frameworks have been configured too. That can fail after the library has started.
_is_complete = False


def init(*, comm: "Intracomm | None" = None, **options: "Unpack[Options]") -> Context:
    """Collective. Gives this rank its GPUs, seed and threads, and starts MPI unless it runs.

    They reach `random`, NumPy, PyTorch, Lightning, TensorFlow and Keras, whether these are imported
    before or after. Only the first call does anything: later ones return the same context, with a
    warning if they ask for something else. A bad option on one rank raises on all.

    Call it first: it may restart the interpreter, with `deterministic` to fix `PYTHONHASHSEED`, and
    with `portable` if NumPy or PyTorch is imported already.
    `comm`, from mpi4py, limits the job to its ranks. A worker that imports the script again gets
    its parent's context, and starts no MPI.
    """
    return _start(comm, options, may_restart=True)


def init_unless_done(options: Options) -> Context:
    """Starts distinit in the middle of a script, without restarting or reseeding anything.

    If the user has called `init()` already, `options` are ignored.
    """
    if _context is not None and _is_complete:
        return _context
    with _frameworks.generators_kept():
        return _start(None, options, may_restart=False)


def prepare_for_adapter() -> None:
    """Restarts Python if `deterministic` needs that. An adapter calls this as it is imported.

    The import is near the top of a script, while the adapter's `init` is too late for a restart.
    """
    if _context is not None or has_parent() or _is_importing_for_a_worker():
        return
    # The adapters turn `deterministic` on, unless its variable says otherwise.
    if not os.environ.get("DISTINIT_DETERMINISTIC") or _core.asks_for("deterministic", {}):
        _restart.restart_if_safe(_variables_for_determinism())


def init_for_script(comm: "Intracomm | None" = None, **options: "Unpack[Options]") -> Context:
    """Starts distinit, unless it runs, for a script that was written for Horovod or torchrun.

    It seeds nothing, and leaves the host's GPUs visible, since such a script picks one itself.
    """
    if _context is not None and _is_complete:
        return _context
    # Without a seed, the library would draw one and print it, although nothing uses it.
    defaults: Options = {"gpu_visibility": "select", "seed": 0, **options}
    return _start(comm, {}, may_restart=False, seeds=False, defaults=defaults)


def _start(
    comm: "Intracomm | None",
    options: Options,
    *,
    may_restart: bool,
    seeds: bool = True,
    defaults: Options | None = None,
) -> Context:
    global _context, _is_complete
    texts = _texts_of(options)
    with _lock, _log.warnings_deferred():
        reporter = _install_message_hooks()
        is_importing = _is_importing_for_a_worker()
        # Without a launcher, a worker that brings options is a job of its own, as in a sweep.
        is_worker = is_importing or (has_parent() and (not texts or _core.would_pass_for_parent()))
        _portable.note_imports()
        if may_restart and _context is None and not is_worker:
            _restart.restart_if_safe(_variables_for_restart(texts))
        dist = _core.start(texts, _texts_of(defaults or {}), _handle_of(comm), is_worker)
        is_child = _core.is_child_process()

        if _context is None:
            _context = dist
            reporter.is_alone = is_child or (dist.size == 1 and comm is None)
            os.environb.update(_core.planned_variables(dist))
            if not is_child:
                _core.offer_python_frames()
                _leave_job_before_fork_ends(dist)
            if may_restart and dist.deterministic and not is_child:
                _hash_seed.warn_if_random(dist)
        # A worker that is running its task has been seeded by its loader.
        if not _is_complete and (is_importing or not is_child):
            _frameworks.configure(_context, seeds=seeds)
            _is_complete = True
        return _context


def _variables_for_restart(texts: dict[str, bytes]) -> dict[bytes, bytes]:
    variables = _variables_for_determinism() if _core.asks_for("deterministic", texts) else {}
    if _core.asks_for("portable", texts):
        variables.update(_portable.variables_for_restart())
    return variables


def _variables_for_determinism() -> dict[bytes, bytes]:
    variables = _hash_seed.variables_for_restart()
    # PyTorch starts with one thread under mpirun, and under torchrun if a host has several ranks.
    # The lines above `init()` must compute the same bits on a rank that has its host to itself.
    threads = b"OMP_NUM_THREADS"
    if _core.has_torch_launcher() and threads not in _restart.first_environment() | os.environb:
        variables[threads] = b"1"
    return variables


def limit_of(dist: Context, option: str) -> float:
    """The value of a timeout option in seconds, or infinity if it is 0."""
    return float(dist.options[option].removesuffix("s")) or math.inf


def honour_timeout(dist: Context, timeout: timedelta, *, may_shorten: bool) -> None:
    """Makes a timeout that the script has given to its framework the job's `collective_timeout`.

    If `timeout` and the option both differ from their common default, the longer one holds. Without
    `may_shorten`, the option is only ever raised.
    """
    if not isinstance(timeout, timedelta):
        raise bad_input(f"timeout cannot be {timeout!r}; pass a datetime.timedelta")
    seconds, current = timeout.total_seconds(), limit_of(dist, "collective_timeout")
    if seconds == _DEFAULT_TIMEOUT_SECONDS or seconds <= 0:
        return
    if seconds > current or (may_shorten and current == _DEFAULT_TIMEOUT_SECONDS):
        _core.set_collective_timeout(dist, min(seconds, _LONGEST_TIMEOUT_SECONDS))


def finalize() -> None:
    """Collective. Waits for the other ranks, and ends MPI if `init()` started it.

    Leaving the script does the same, so few need this call.
    """
    _core.finalize()


@functools.cache
def _install_message_hooks() -> FailureReporter:
    _log.start()
    reporter = FailureReporter()
    sys.excepthook = reporter
    return reporter


def _leave_job_before_fork_ends(dist: Context) -> None:
    """`multiprocessing` ends a forked process with `os._exit`, which skips the C exit handlers."""
    if dist.size == 1 or not has_parent():
        return
    if sys.modules["multiprocessing"].get_start_method(allow_none=True) != "spawn":
        wrap(os, "_exit", lambda stock_exit, status: stock_exit(_core.end_job_at_exit(status)))


def has_parent() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _is_importing_for_a_worker() -> bool:
    """While a process of `multiprocessing` imports the script, it does not know its parent yet."""
    multiprocessing = sys.modules.get("multiprocessing")
    return getattr(multiprocessing and multiprocessing.current_process(), "_inheriting", False)


def _texts_of(options: Options) -> dict[str, bytes]:
    given = {name: value for name, value in options.items() if value is not None}
    return {name: os.fsencode(_text_of(value)) for name, value in given.items()}


def _text_of(value: object) -> str:
    """Spells a value as a flag would. The library validates it, so all ranks fail together."""
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, signal.Signals):
        return value.name
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0:
        return ",".join(map(_text_of, value)) or "none"
    return printable(str(value))


def _handle_of(comm: "Intracomm | None") -> int | None:
    if comm is None:
        return None
    if not hasattr(comm, "py2f") or not _core.is_mpi_running():
        raise bad_input(f"comm cannot be {comm!r}; use a communicator of mpi4py, once MPI runs")
    return int(comm.py2f())
