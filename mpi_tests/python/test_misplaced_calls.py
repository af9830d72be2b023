"""Collectives from the wrong thread, process or handler, and with bad arguments on one rank."""

import sys

import pytest


def test_a_bad_argument_on_one_rank_is_raised_on_all(job):
    def rank():
        import numpy as np

        import distinit

        dist = distinit.init(seed=1, collective_timeout=20)
        is_odd = dist.rank == 1
        values = np.ones(4)[::2] if is_odd else np.ones(2)
        total = distinit.TreeSum(dist, 2, 2, "float64")
        total.add(dist.rank, np.ones(2))
        messages = []
        for call in (
            lambda: distinit.allreduce_sum(dist, values),
            lambda: distinit.broadcast(dist, values),
            lambda: total.finish(values),
            lambda: distinit.exact_sum(dist, ["one"] if is_odd else [1]),
            lambda: distinit.barrier(dist, name=7 if is_odd else "seven"),
            lambda: distinit.broadcast_object(dist, lambda: 0, root=1),
            lambda: distinit.Audit(dist).replicated(0, "", {1} if is_odd else 1),
            lambda: distinit.on_rank_zero(dist, lambda: distinit.barrier(dist)),
        ):
            try:
                call()
            except distinit.Error as error:
                messages.append(str(error))
        return [messages, total.finish(np.empty(2)).tolist()]

    first, second = job(2, rank).results
    assert first == second
    assert [text.startswith("rank 1 (") for text in first[0]] == [True] * 7 + [False]
    assert first[1] == [2, 2]


def test_a_refused_call_from_a_thread_or_a_handler_does_not_disturb_the_job(job):
    def rank():
        import signal
        import threading
        import time
        from pathlib import Path

        import distinit

        dist = distinit.init(seed=1, collective_timeout=60)
        messages = []

        def intrude(*_):
            try:
                distinit.exact_sum(dist, 100, name="sum")
            except distinit.Error as error:
                messages.append(str(error))

        def in_handler(*_):
            intrude()
            thread = threading.Thread(target=intrude)
            thread.start()
            thread.join()
            Path("intruded").touch()

        if dist.rank == 0:
            signal.signal(signal.SIGALRM, in_handler)
            signal.alarm(1)
        while dist.rank == 1 and not Path("intruded").exists():
            time.sleep(0.05)
        return [distinit.exact_sum(dist, 1, name="sum"), messages]

    [total, (handler, thread)], other = job(2, rank).results
    assert [total, other] == [2, [2, []]]
    assert "from a handler during exact_sum" in handler
    assert "another thread" in thread


def test_when_every_rank_exits_from_a_handler_the_job_ends_with_their_status(job):
    def rank():
        import signal
        import sys
        import time

        import distinit

        dist = distinit.init(seed=1)
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
        signal.alarm(1)
        if dist.rank == 1:
            time.sleep(200)
        distinit.barrier(dist)

    err = job(3, rank).err
    assert "was interrupted in barrier" in err
    assert "and exited with status 0" in err
    assert "timed out" not in err


WORKERS = """
import multiprocessing, os, random, sys
import distinit

dist = distinit.init(seed=42, deterministic=True, init_timeout=20, collective_timeout=20)
first_draw = random.random()

def work():
    assert first_draw == random.Random(dist.seed).random()
    try:
        distinit.exact_sum(dist, 100, name="sum")
    except distinit.Error as error:
        return dist.rank, dist.size, dist.seed, "child process" in str(error)

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        seen = pool.apply(work)
    assert seen == (dist.rank, 2, 42 + dist.rank, True), seen
    os.write(1, f"sum={distinit.exact_sum(dist, 1, name='sum')}\\n".encode())
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_has_its_parents_context_but_is_no_rank(run, build, tmp_path, method):
    (tmp_path / "script.py").write_text(WORKERS)
    launch = [build / "mpi_tests/bin/launch", "2", "timeout", "60"]
    outcome = run([*launch, sys.executable, tmp_path / "script.py", method])
    assert (outcome.out, outcome.err) == ("sum=2.0\n" * 2, "")


LATE_WORKERS = """
import multiprocessing, random
import distinit

def job_of_its_own(seed):
    dist = distinit.init(seed=seed)
    return dist.seed + distinit.exact_sum(dist, 0.5)

def only_asks():
    random.seed(5)
    return distinit.init().seed, random.random() == random.Random(5).random()

if __name__ == "__main__":
    distinit.init(seed=1)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print(pool.apply(job_of_its_own, [10]), pool.apply(only_asks))
"""


def test_without_a_launcher_a_worker_may_start_a_job_and_one_that_only_asks_is_not_reseeded(
    run, tmp_path
):
    (tmp_path / "script.py").write_text(LATE_WORKERS)
    assert run([sys.executable, tmp_path / "script.py"], timeout=60).out == "10.5 (1, True)\n"


def test_another_program_that_a_rank_starts_cannot_pass_for_it(job):
    def rank():
        import subprocess
        import sys

        import distinit

        dist = distinit.init(seed=1)
        command = [sys.executable, "-c", "import distinit; distinit.init(init_timeout=5)"]
        child = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
        return [f"child process of rank {dist.rank}" in child.stderr, distinit.exact_sum(dist, 1)]

    assert job(2, rank).results == [[True, 2]] * 2
