"""Python scripts under torchrun and `torch.multiprocessing`, on the build for MPICH."""

import sys
from pathlib import Path

import pytest


def train_beside_gloo(seed):
    """Starts Gloo after distinit, and trains on data whose bits follow the threads before that."""
    import os
    import subprocess
    import sys

    import torch

    import distinit
    import distinit.horovod.torch as hvd
    import distinit.torch

    threads_at_first = torch.get_num_threads()
    scale = torch.arange(1, 3e6).rsqrt().sum() / 1000
    dist = distinit.init(seed=seed, deterministic=True, seed_derivation="shared")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    gradients = distinit.torch.GradientSum(dist, model, 5)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        for _ in gradients.leaves(step):
            model(scale * torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    results = {"weights": distinit.fingerprint(model.state_dict()), "threads": threads_at_first}
    if "RANK" not in os.environ:
        return results

    for backend in ("gloo", "distinit"):
        torch.distributed.init_process_group(backend)
        torch.distributed.all_reduce(total := torch.ones(1))
        results[backend] = total.item()
        torch.distributed.destroy_process_group()
    hvd.init()
    results["horovod"] = hvd.allreduce(torch.ones(1), op=hvd.Sum).item()
    results["place"] = [dist.node_rank, dist.local_rank]
    if dist.rank == 0:
        child = [sys.executable, "-c", "import distinit; distinit.init()"]
        results["child"] = subprocess.run(child, capture_output=True, text=True).stderr
    return results


@pytest.fixture(scope="module")
def under_mpirun(job):
    [results] = job(1, train_beside_gloo, 1).results
    return results


@pytest.mark.parametrize(
    "layout",
    [
        "2+1@static",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("3@c10d", "2+1@c10d", "2+1@pods")
        ),
    ],
)
def test_the_launcher_does_not_reach_the_bits(job, on_mpich, under_mpirun, layout):
    outcome = job(layout, train_beside_gloo, 1, variables=on_mpich)
    assert len(outcome.results) == 3
    expected = under_mpirun | {"threads": 1, "gloo": 3, "distinit": 3, "horovod": 3}
    for results in outcome.results:
        assert {key: results[key] for key in expected} == expected
    places = sorted(results["place"] for results in outcome.results)
    assert places[-1][0] == layout.count("+")
    assert "child process of rank 0" in outcome.results[0]["child"]
    assert "DistinitWarning" not in outcome.err


def test_another_seed_gives_other_bits(job, under_mpirun):
    [results] = job(1, train_beside_gloo, 2).results
    assert results["weights"] != under_mpirun["weights"]


SPAWNS = """
import os, sys
import torch
import distinit, distinit.torch

def work(rank, way):
    if way == "arguments":
        torch.distributed.init_process_group("distinit", rank=rank, world_size=2)
    else:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist = distinit.init()
    os.write(1, f"{way}: rank {dist.rank} has {distinit.exact_sum(dist, rank + 1)}\\n".encode())
    if way == "failing" and rank == 1:
        raise ValueError("no data")
    distinit.barrier(dist)

if __name__ == "__main__":
    for way in ("forked", "arguments"):
        torch.multiprocessing.start_processes(work, (way,), 2, start_method="fork")
    try:
        torch.multiprocessing.start_processes(work, ("failing",), 2, start_method="fork")
    except torch.multiprocessing.ProcessRaisedException as error:
        print(f"rank {error.error_index} raised", str(error).split()[-1])
    # A parent may have started distinit for itself.
    distinit.init(seed=1)
    torch.multiprocessing.spawn(work, ("spawned",), 2)
"""


@pytest.mark.slow
def test_multiprocessing_starts_one_job_after_another(run, on_mpich, tmp_path):
    (tmp_path / "spawns.py").write_text(SPAWNS)
    # The ranks are no part of the job that MPI's launcher has started.
    launcher = [Path(__file__).parents[3] / "build/mpich-prefix/bin/mpiexec", "-n", "1"]
    command = [*launcher, sys.executable, "spawns.py"]
    outcome = run(command, cwd=tmp_path, variables=on_mpich, timeout=200)
    ways = ("forked", "arguments", "failing", "spawned")
    expected = {f"{way}: rank {rank} has 3.0" for way in ways for rank in (0, 1)}
    assert set(outcome.out.splitlines()) == {*expected, "rank 1 raised data"}


def start_gloo_first():
    import torch

    import distinit

    torch.distributed.init_process_group("gloo")
    dist = distinit.init(seed=1, deterministic=True)
    torch.distributed.all_reduce(total := torch.ones(1))
    torch.distributed.destroy_process_group()
    return [total.item(), distinit.exact_sum(dist, 1), dist.node_count]


@pytest.mark.slow
def test_pods_meet_through_the_scripts_own_store(job, on_mpich):
    assert job("1+1@pods", start_gloo_first, variables=on_mpich).results == [[2, 2, 2]] * 2


@pytest.mark.slow
def test_python_does_not_restart_once_gloo_runs(job, on_mpich):
    """torchrun sets OMP_NUM_THREADS on the first host only, so only its ranks would restart."""
    assert job("2+1@static", start_gloo_first, variables=on_mpich).results == [[3, 3, 2]] * 3


def interrupt_the_wait():
    import os
    import signal
    import threading

    import distinit

    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        distinit.init(seed=1, init_timeout=30)
    except KeyboardInterrupt:
        return "interrupted"


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_the_wait_for_other_ranks(job, on_mpich, rank):
    variables = on_mpich | {"RANK": rank, "WORLD_SIZE": 2}
    assert job(None, interrupt_the_wait, variables=variables).results == ["interrupted"]


def fork_ranks():
    """Returns the ranks' exit codes for a healthy job, a failed one, and one begun too early."""
    import contextlib
    import multiprocessing
    import os
    import threading
    import time

    import distinit

    def work(rank, way):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        dist = distinit.init(seed=1)
        if way == "healthy":
            threading.Thread(
                target=lambda: [time.sleep(0.2), print(distinit.exact_sum(dist, 7))]
            ).start()
        elif rank == 1:
            with contextlib.suppress(distinit.Error):
                distinit.barrier(dist)

    def exit_codes(way):
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=work, args=(rank, way)) for rank in range(2)]
        for method in (fork.Process.start, fork.Process.join):
            for rank in ranks:
                method(rank)
        return [rank.exitcode for rank in ranks]

    codes = [exit_codes("healthy"), exit_codes("failing")]
    distinit.init(seed=1)
    return [*codes, exit_codes("healthy")]


def test_forked_ranks_end_with_the_jobs_outcome(job, on_mpich):
    outcome = job(None, fork_ranks, variables=on_mpich)
    assert outcome.results == [[[0, 0], [1, 1], [1, 1]]]
    assert outcome.out.count("14.0") == 2
    assert "not at the top of the script" in outcome.err


def wait_for_a_late_rank():
    import time

    import distinit

    def load_slowly():
        time.sleep(60)

    dist = distinit.init(seed=1, collective_timeout=4)
    if dist.rank == 1:
        load_slowly()
    distinit.barrier(dist)


def test_a_stuck_rank_is_shown_with_its_stack(job, on_mpich):
    outcome = job("1+1@pods", wait_for_a_late_rank, variables=on_mpich, status=None)
    assert "for rank 1 (node1)" in outcome.err
    assert "load_slowly" in outcome.err


def import_mpi4py_first():
    from mpi4py import MPI  # noqa: F401

    import distinit

    distinit.init(seed=1)


def test_an_mpi_that_has_started_alone_is_an_error(job):
    variables = {"RANK": 0, "WORLD_SIZE": 2}
    outcome = job(None, import_mpi4py_first, variables=variables, status=None)
    assert "before mpi4py's MPI is imported" in outcome.err
