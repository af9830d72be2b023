"""Applies this rank's seed, threads, GPUs and determinism to each framework that the script uses.

The tables at the end of this file name a function for each module. `configure` calls it at once if
the module has been imported, and otherwise right after its import.
"""

import contextlib
import functools
import importlib.util
import os
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from distinit import (
    _core,
    _imports,
    _log,
    _portable,
    _shard_operators,
    _shard_origins,
    _shards,
    _strict,
)
from distinit._collectives import on_every_rank
from distinit._core import Context
from distinit._errors import bad_input

# For each log_level: that of TensorFlow's Python logger, and TF_CPP_MIN_LOG_LEVEL.
_TENSORFLOW_LEVELS = {
    "debug": ("DEBUG", "0"),
    "info": ("INFO", "0"),
    "warn": ("WARNING", "1"),
    "error": ("ERROR", "2"),
    "off": ("CRITICAL", "3"),
}


def configure(dist: Context, *, seeds: bool) -> None:
    """Collective. Sets up the frameworks, and with `seeds` also seeds them.

    If one rank's framework has started too early to be set up, all ranks raise.
    """
    _shards.use_job(dist)
    # TensorFlow reads this as it is imported.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", _TENSORFLOW_LEVELS[dist.options["log_level"]][1])
    if dist.gpus:
        suggest_nccl()
    tables = [_SET_UPS, _SEEDERS] if seeds else [_SET_UPS]
    is_portable = dist.options["portable"] == "on"
    if is_portable:
        tables.insert(0, _portable.CHECKS)

    def set_up(name: str, module: ModuleType) -> None:
        for table in tables:
            if name in table:
                table[name](dist, module)

    # The seeders set the order, so `random` and NumPy are seeded before a framework draws on them.
    hooks = {name: functools.partial(set_up, name) for table in tables[::-1] for name in table}

    def set_up_imported() -> None:
        if is_portable:
            _portable.prepare()
        for name in [name for name in hooks if sys.modules.get(name) is not None]:
            hooks.pop(name)(sys.modules[name])

    if _core.is_child_process():
        set_up_imported()
    else:
        on_every_rank(dist, set_up_imported, name="distinit.init")
    # Importing TensorFlow draws from `random`, which Keras then takes its initial weights from.
    _imports.after_import(hooks, guard=generators_kept)


def suggest_nccl() -> None:
    """Points the library at pip's NCCL, since PyTorch fails to import after any other one."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or []
    paths = (Path(folder, "nccl/lib/libnccl.so.2") for folder in folders)
    if found := next((path for path in paths if path.exists()), None):
        _core.suggest_nccl(os.fsencode(found))


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Restores the global generators of `random`, NumPy and PyTorch's CPU when the block ends."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        # A module whose import has only begun is still empty.
        numpy_random: Any = sys.modules.get("numpy.random")
        if hasattr(numpy_random, "get_state"):
            undo.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        torch: Any = sys.modules.get("torch")
        if hasattr(torch, "get_rng_state"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def _set_up_torch(dist: Context, torch: ModuleType) -> None:
    torch.set_num_threads(dist.intra_op_threads)
    if torch.get_num_interop_threads() != dist.inter_op_threads:
        try:
            torch.set_num_interop_threads(dist.inter_op_threads)
        except RuntimeError:
            _log.warn(
                f"PyTorch's inter-op thread count was already {torch.get_num_interop_threads()} and"
                f" cannot become the planned {dist.inter_op_threads}; set it through"
                " inter_op_threads, and move distinit.init() before the first use of PyTorch"
            )
    if dist.deterministic:
        if not torch.are_deterministic_algorithms_enabled():
            # Filling writes every new tensor twice, and helps only a program that reads it unset.
            torch.utils.deterministic.fill_uninitialized_memory = False
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
    if dist.options["tf32"] == "off":
        require_no_tf32_request(dist, torch, has_forbidden_it=False)
        _forbid_tf32(torch)
    # Even asking whether CUDA is available starts the driver, and a process that is forked
    # afterwards cannot use it. So CUDA is left alone in a worker, and if the default device will
    # do.
    needs_cuda = bool(dist.gpus) and (
        dist.gpus[0].ordinal != 0 or any(gpu.memory_limit_bytes for gpu in dist.gpus)
    )
    if needs_cuda and not _core.is_child_process() and torch.cuda.is_available():
        torch.cuda.set_device(dist.gpus[0].ordinal)
        for gpu in dist.gpus:
            if gpu.memory_limit_bytes:
                whole = torch.cuda.get_device_properties(gpu.ordinal).total_memory
                share = min(gpu.memory_limit_bytes / whole, 1.0)
                torch.cuda.set_per_process_memory_fraction(share, gpu.ordinal)


def asks_for_tf32(torch: ModuleType, *, has_forbidden_it: bool = False) -> bool:
    """Whether the program has turned on one of PyTorch's TF32 switches.

    cuDNN's switches are on by default, so they count only once distinit has turned them off.
    """
    backends = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return bool(torch.get_float32_matmul_precision() != "highest")
    switches = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]
    if has_forbidden_it:
        switches += [backends.cudnn.conv, backends.cudnn.rnn]
    return any(switch.fp32_precision not in ("none", "ieee") for switch in switches)


def require_no_tf32_request(dist: Context, torch: ModuleType, *, has_forbidden_it: bool) -> None:
    """Refuses a request for TF32, which the option `tf32=off` would silently override."""
    if asks_for_tf32(torch, has_forbidden_it=has_forbidden_it):
        _strict.refuse(
            dist,
            "the program has asked PyTorch for TensorFloat-32, as set_float32_matmul_precision and"
            " allow_tf32 do, but distinit's option tf32 is off, as by default under deterministic;"
            " pass tf32=True to distinit.init(), or set DISTINIT_TF32=on. TF32 repeats exactly too",
        )


def _forbid_tf32(torch: ModuleType) -> None:
    """Turns off both PyTorch's old and its new switches, since it raises if they disagree."""
    backends = torch.backends
    if hasattr(backends, "fp32_precision"):
        parts = ("matmul", "conv", "rnn")
        mkldnn_switches = (getattr(backends.mkldnn, part) for part in parts)
        for switch in (backends, backends.cudnn, backends.mkldnn, *mkldnn_switches):
            if switch.fp32_precision not in ("none", "ieee"):
                switch.fp32_precision = "ieee"
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False


def _seed_lightning(dist: Context, _lightning: ModuleType) -> None:
    # These are the variables of seed_everything(workers=True). All ranks need the same seed, since
    # Lightning shuffles with it before it shards the samples.
    os.environ["PL_GLOBAL_SEED"] = str(dist.master_seed % 2**32)
    os.environ["PL_SEED_WORKERS"] = "1"


def _set_up_tensorflow(dist: Context, tf: ModuleType) -> None:
    level = dist.options["log_level"]
    tf.get_logger().setLevel(_TENSORFLOW_LEVELS[level][0])
    try:
        tf.config.threading.set_intra_op_parallelism_threads(dist.intra_op_threads)
        tf.config.threading.set_inter_op_parallelism_threads(dist.inter_op_threads)
        if dist.gpus:
            _give_gpus_to_tensorflow(dist, tf)
    except RuntimeError as error:
        raise bad_input(
            f"TensorFlow has started its runtime already ({error}). Move distinit.init() above the"
            " first line that makes a tensor, a data set or a model, in imported modules too"
        ) from error
    if level == "debug":
        tf.debugging.set_log_device_placement(True)
    if dist.deterministic:
        tf.config.experimental.enable_op_determinism()
    if dist.options["tf32"] == "off":
        tf.config.experimental.enable_tensor_float_32_execution(False)


def _give_gpus_to_tensorflow(dist: Context, tf: ModuleType) -> None:
    found = tf.config.list_physical_devices("GPU")
    assigned = [(gpu, found[gpu.ordinal]) for gpu in dist.gpus if gpu.ordinal < len(found)]
    tf.config.set_visible_devices([device for _, device in assigned], "GPU")
    # TensorFlow takes a limit or growth, never both; with a limit, growth comes from its variable.
    for gpu, device in assigned:
        if gpu.memory_limit_bytes:
            mebibytes = gpu.memory_limit_bytes >> 20
            limit = tf.config.LogicalDeviceConfiguration(memory_limit=mebibytes)
            tf.config.set_logical_device_configuration(device, [limit])
        else:
            grows = dist.options["gpu_memory_growth"] == "on"
            tf.config.experimental.set_memory_growth(device, grows)


def _seed_keras(dist: Context, keras: ModuleType) -> None:
    # Keras also seeds Python and NumPy, whose generators may have advanced since init().
    with generators_kept():
        keras.utils.set_random_seed(dist.seed % 2**32)


def _set_up_jax(dist: Context, _jax: ModuleType) -> None:
    has_share = {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ)
    if not has_share and any(gpu.memory_limit_bytes for gpu in dist.gpus):
        _log.warn(
            "gpu_memory_limit does not reach JAX, which takes a fraction of the GPU, since the"
            " GPU's size is unknown; set XLA_PYTHON_CLIENT_MEM_FRACTION yourself"
        )


_Table = dict[str, Callable[[Context, ModuleType], None]]

_SET_UPS: _Table = {
    "torch": _set_up_torch,
    "torch.distributed.tensor": _shard_operators.correct,
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": _shard_origins.watch_sharding,
    "jax": _set_up_jax,
    "tensorflow": _set_up_tensorflow,
}
_SEEDERS: _Table = {
    "random": lambda dist, module: module.seed(dist.seed),
    "numpy.random": lambda dist, module: module.seed(dist.seed % 2**32),
    "torch": lambda dist, torch: torch.manual_seed(dist.seed),
    "lightning": _seed_lightning,
    "lightning_fabric": _seed_lightning,
    "pytorch_lightning": _seed_lightning,
    "tensorflow": lambda dist, tf: tf.random.set_seed(dist.seed % 2**32),
    "keras": _seed_keras,
    "tf_keras": _seed_keras,
}
