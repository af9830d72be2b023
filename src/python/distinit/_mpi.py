"""Loads an MPI library when the package is imported, and picks the extension that fits it.

The wheel has one build of the extension for Open MPI's ABI and one for MPICH's. The library is the
one that is loaded already, or the one in `DISTINIT_LIBMPI`, or else the first that `_search` finds.
This runs before any C++, so it has its own tables of launchers.
"""

import contextlib
import ctypes
import itertools
import os
import re
import shutil
import signal
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_BUILDS = Path(__file__).parent / "_native"

# MPICH's ABI is also that of Intel MPI, MVAPICH and Cray's.
_LIBRARIES = {
    "openmpi": ("libmpi.so.40",),
    "mpich": ("libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"),
}
# If both MPIs are installed in one folder, the plain `mpiexec` may belong to the other.
_LAUNCHERS = {"openmpi": ("mpiexec.openmpi", "mpiexec"), "mpich": ("mpiexec.hydra", "mpiexec")}
_DAEMONS = re.compile(r"(orterun|orted|prterun|prted?|hydra_pmi_proxy|mpirun|mpiexec)\b")
# The ABIs that may go with each launcher's variable. The innermost launcher comes first, since
# Hydra may run within an allocation that has PMIx.
_LAUNCH_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": ("openmpi",),
    "MPI_LOCALRANKID": ("mpich",),
    "PALS_RANKID": ("mpich",),
    "PMIX_RANK": ("openmpi", "mpich"),
    "PMI_RANK": ("mpich", "openmpi"),
}
_INSTALL = (
    "Install one with pip install 'distinit[openmpi]' or pip install 'distinit[mpich]', or load"
    " your cluster's MPI module"
)


class Library(NamedTuple):
    abi: str
    path: Path

    def launcher(self) -> Path | None:
        # The library lies in PREFIX/lib, or one level deeper.
        folders = (prefix / "bin" for prefix in self.path.parents[1:3])
        paths = (folder / name for folder in folders for name in _LAUNCHERS[self.abi])
        return next((path for path in paths if path.exists()), None)


def _load() -> Library:
    launch = next((name for name in _LAUNCH_VARIABLES if name in os.environ), None)
    abis = _LAUNCH_VARIABLES[launch] if launch else tuple(_LIBRARIES)
    found = _search(abis, bool(launch))
    remedy = "Load the module of the MPI that launched this job" if launch else _INSTALL
    # Only MPICH can start under torchrun. With another MPI, it is `init()` that says so.
    has_torch_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if has_torch_rank and ("TORCHELASTIC_RUN_ID" in os.environ or not launch):
        found = itertools.chain(_search(("mpich",), is_launched=False), found)
        abis, remedy = ("mpich",), "Install it with pip install 'distinit[mpich]'"
    library = _in_use() or _named_by_user() or next(found, None)
    if library is None:
        names = " or ".join(name for abi in abis for name in _LIBRARIES[abi])
        raise ImportError(
            f"distinit needs an MPI library, and found no {names}. {remedy}, or set"
            " DISTINIT_LIBMPI to the library's path"
        )
    try:
        # The builds name no MPI library, and take their symbols from this one.
        ctypes.CDLL(str(library.path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise ImportError(f"distinit cannot load {library.path}: {error}. {_INSTALL}") from None
    # UCX installs a handler for SIGHUP as it is loaded, which would undo nohup. Python still
    # remembers the earlier setting.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.modules["distinit"].__path__.append(str(_BUILDS / library.abi))
    return library


def _abi_of(path: Path) -> str | None:
    matches = (abi for abi, names in _LIBRARIES.items() if path.name.startswith(names))
    return next(matches, None)


def _in_use() -> Library | None:
    """The MPI library that is loaded already, as by mpi4py. A process can have only one."""
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        path = Path(line[line.find("/") :]) if "/libmpi" in line else None
        if path and (abi := _abi_of(path)):
            return Library(abi, path)
    return None


def _named_by_user() -> Library | None:
    if not (given := os.environ.get("DISTINIT_LIBMPI", "").strip()):
        return None
    path = Path(given).resolve()
    if not path.is_file() or not (abi := _abi_of(path)):
        raise ImportError(
            f"DISTINIT_LIBMPI cannot be {given!r}; give the path of libmpi.so.40 (Open MPI) or of"
            " libmpi.so.12 (MPICH and its kin), or build distinit from source for your MPI"
        )
    return Library(abi, path)


def _search(abis: tuple[str, ...], is_launched: bool) -> Iterator[Library]:
    """Yields the libraries that have one of the ABIs, with the most suitable first."""

    def within(*folders: Path, abis: tuple[str, ...] = abis) -> Iterator[Library]:
        for abi in abis:
            paths = (folder / name for folder in folders for name in _LIBRARIES[abi])
            # Path.is_file would raise for a folder that may not be read.
            yield from (Library(abi, path) for path in paths if os.path.isfile(path))  # noqa: PTH113

    def beside(launcher: str | Path | None) -> Iterator[Library]:
        if not launcher:
            return
        program = Path(launcher).resolve()
        hydra_first = sorted(abis, key=lambda abi: (abi == "mpich") != ("hydra" in program.name))
        yield from within(*_folders_of(program.parent.parent), abis=tuple(hydra_first))

    # Where pip puts the extras: in the environment, or with --user.
    from_pip = [Path(base, "lib") for base in (sys.prefix, site.getuserbase())]
    yield from beside(_launcher_of_this_rank() if is_launched else None)
    yield from beside(shutil.which(os.environ.get("MPIRUN", "")))
    # A scheduler's launcher works best with the site's MPI.
    if not is_launched:
        yield from within(*from_pip)
        yield from beside(shutil.which("mpiexec"))
    yield from within(*map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))))
    yield from beside(shutil.which("mpiexec"))
    yield from within(*from_pip, *_folders_of(Path("/usr/local")), *_folders_of(Path("/usr")))


def _folders_of(prefix: Path) -> list[Path]:
    multiarch = sysconfig.get_config_var("MULTIARCH") or f"{os.uname().machine}-linux-gnu"
    return [prefix / name for name in ("lib", "lib64", f"lib/{multiarch}", "lib/release")]


def _launcher_of_this_rank() -> Path | None:
    """The nearest ancestor process that is an MPI launcher. Scripts may run in between."""
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process > 0:
            program = Path(f"/proc/{process}/exe").readlink()
            if _DAEMONS.match(program.name):
                return program
            # The parent's id is the second field after the program's name, which is in parentheses.
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


try:
    # A build from source is linked to its MPI.
    LOADED = _load() if _BUILDS.is_dir() else None
except ImportError as error:
    # The `distinit` command imports the package before it can catch an error.
    if Path(sys.argv[0]).name != "distinit":
        raise
    print(f"distinit: error: {error}", file=sys.stderr)
    sys.exit(2)  # The command's status for a program that cannot be run.
