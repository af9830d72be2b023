"""The package as users get it, outside the checkout: from a wheel, and from a git URL."""

import difflib
import json
import shutil
import site
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]
EXAMPLES = CHECKOUT / "docs/examples"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory, run):
    """Holds the examples, a text, and a git repository of the sources, committed or not."""
    folder = tmp_path_factory.mktemp("install")
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True)
    shutil.copy(CHECKOUT / "docs/own-loop.md", folder / "book.txt")
    shutil.copytree(CHECKOUT, folder / "repository", ignore=shutil.ignore_patterns("build", ".git"))
    git = [
        "git",
        "-C",
        folder / "repository",
        "-c",
        "user.name=test",
        "-c",
        "user.email=t@localhost",
    ]
    for words in (["init"], ["add", "--all"], ["commit", "--message", "Snapshot"]):
        run([*git, *words])
    return folder


def pip(run, scratch, python, *words):
    variables = {
        "PYTHONPATH": None,
        # One build folder, and paths relative to its parent, let ccache serve the second build.
        "SKBUILD_BUILD_DIR": "build/wheel",
        "CCACHE_NOHASHDIR": 1,
        "CCACHE_BASEDIR": scratch,
        "TMPDIR": scratch,
        "CMAKE_BUILD_PARALLEL_LEVEL": 2,
        # File by file, which shows an include that is missing.
        "CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DDISTINIT_CUDA_ARCHITECTURES=80"
        " -DCMAKE_UNITY_BUILD=OFF",
    }
    run([python, "-m", "pip", *words, "--no-build-isolation", "--no-index"], variables=variables)


def install(run, scratch, name, source):
    """Returns a way to run commands in a new environment, which borrows PyTorch from ours."""
    run([sys.executable, "-m", "venv", "--without-pip", scratch / name])
    [packages] = (scratch / name).glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip(run, scratch, scratch / name / "bin/python", "install", source)

    def run_installed(program, *words, **options):
        command = [scratch / name / "bin" / program, *words]
        return run(command, cwd=scratch, variables={"PYTHONPATH": None}, **options)

    maps = run_installed("python", "-c", "import distinit; print(open('/proc/self/maps').read())")
    assert f"{packages}/distinit/lib/libdistinit.so.0" in maps.out
    return run_installed


@pytest.fixture(scope="module")
def from_wheel(run, scratch, build):
    pip(run, scratch, sys.executable, "wheel", scratch / "repository", "--wheel-dir", scratch)
    [wheel] = scratch.glob("distinit-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"distinit/py.typed", "distinit/_core.pyi"} <= set(names)
    libraries = {f"distinit/lib/{path.name}" for path in build.glob("lib/libdistinit*.so.0.3")}
    libraries |= {f"distinit/lib/libdistinit_{name}.so" for name in ("command", "portable")}
    assert {name for name in names if "/lib/" in name} == libraries
    return install(run, scratch, "from_wheel", wheel)


@pytest.fixture(scope="module")
def from_git(run, scratch):
    return install(run, scratch, "from_git", f"git+file://{scratch}/repository")


def check(request, source, script, status):
    python = request.getfixturevalue("scratch") / source / "bin/python"
    program = [python, script, "book.txt", "--steps", "3"]
    words = ["check", "--layouts", "1,2,3,2+1", "--json", "--", *program]
    return json.loads(request.getfixturevalue(source)("distinit", *words, status=status).out)


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_the_example_passes_the_check(request, source):
    assert check(request, source, "same_bits.py", status=0)["verdict"] == "identical"


LOADS_NCCL = """
import distinit
{before}
dist = distinit.init(seed=1)
distinit.TreeSum(dist, 1, 9, device="cuda")
{after}
print(*sorted({{line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}}))
print(open("/proc/self/maps").read().count("distinit/lib/libdistinit_cuda") > 0)
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_plugin_and_pytorch_share_one_nccl(from_wheel, run, scratch, build, when):
    mocks = build / "mpi_tests/mocks"
    if not (mocks / "cuda/libcudart.so").exists():
        pytest.skip("this build has no CUDA")
    # Only the driver stands in.
    driver = scratch / f"driver-{when}"
    driver.mkdir()
    (driver / "libcuda.so.1").symlink_to(mocks / "cuda/libcuda.so.1")
    script = LOADS_NCCL.format(**{"before": "", "after": "", when: "import torch"})
    variables = {"PYTHONPATH": None, "LD_LIBRARY_PATH": f"{mocks}/nvml:{driver}"}
    outcome = run([scratch / "from_wheel/bin/python", "-c", script], variables=variables)
    nccl, has_plugin = outcome.out.splitlines()
    assert nccl.endswith("/site-packages/nvidia/nccl/lib/libnccl.so.2") and " " not in nccl
    assert has_plugin == "True"


ONE_WORD = """
import sys
from torch.distributed import all_reduce, init_process_group
import torch
assert "distinit" not in sys.modules
init_process_group("distinit")
all_reduce(total := torch.ones(1))
print("total", total.item())
"""


def test_pytorch_finds_the_back_end_by_its_entry_points(from_wheel, run, scratch, build):
    command = [
        build / "mpi_tests/bin/launch",
        "2",
        scratch / "from_wheel/bin/python",
        "-c",
        ONE_WORD,
    ]
    assert run(command, variables={"PYTHONPATH": None}).out.count("total 2.0") == 2


def test_its_ddp_twin_fails_the_check(request):
    report = check(request, "from_wheel", "ddp.py", status=1)
    assert "gradients/" in json.dumps(report)


def test_the_example_and_its_single_process_twin_learn(from_wheel):
    for script in ("single.py", "same_bits.py"):
        lines = from_wheel("python", script, "book.txt", "--steps", "21").out.splitlines()
        first, *_, last = (float(line.split()[-1]) for line in lines)
        assert last < 0.8 * first


def test_the_example_is_at_most_ten_lines_from_its_single_process_twin():
    single, ours = (
        [line for line in (EXAMPLES / name).read_text().splitlines() if line]
        for name in ("single.py", "same_bits.py")
    )
    edits = difflib.SequenceMatcher(a=single, b=ours).get_opcodes()
    assert 0 < sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") <= 10
