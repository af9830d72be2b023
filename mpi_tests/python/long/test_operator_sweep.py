"""Every operation of sweep.py gives the same bits on the real CPU and on emulated ones."""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="portable is for x86-64")

SWEEP = Path(__file__).parents[2] / "portable/sweep.py"


def test_no_operation_differs(run, build):
    def sweep(cpu, option, *parts):
        emulator = [] if cpu is None else ["qemu-x86_64", "-cpu", f"{cpu},check=off"]
        command = [build / "bin/distinit", "exec", option, "--seed", "1", "--deterministic", "--"]
        lines = run([*command, *emulator, sys.executable, SWEEP, *parts]).out.splitlines()
        return dict(line.split("\t") for line in lines)

    def differing(one, other):
        return {name for name in other if one[name] != other[name]}

    with ThreadPoolExecutor(2) as pool:
        intel, amd, native = pool.map(sweep, ["Haswell", "EPYC-Rome", None], ["--portable"] * 3)
    assert sum(digest != "unsupported" for digest in native.values()) > 2000
    assert native.keys() == intel.keys() == amd.keys()
    assert not differing(native, intel)
    assert not differing(native, amd)

    usual = (sweep(cpu, "--no-portable", "optimizers") for cpu in (None, "Haswell"))
    assert "optimizers AdamW plain float32" in differing(*usual)
