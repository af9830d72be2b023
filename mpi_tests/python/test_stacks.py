"""A stuck rank's Python frames, and stopping at a signal."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest


def get_stuck(ranks, timeout):
    import ctypes
    import warnings

    import distinit

    def load_batch():
        # This holds the GIL.
        assert ctypes.PyDLL(None).sleep(7) == 0

    warnings.filterwarnings("ignore")  # As many scripts do.
    dist = distinit.init(seed=1, collective_timeout=timeout)
    distinit.barrier(dist, name="before")
    if dist.rank in ranks:
        load_batch()
    distinit.barrier(dist, name="after")


@pytest.mark.parametrize("layout", ["1+2", pytest.param("3", marks=pytest.mark.slow)])
def test_ranks_that_hold_the_gil_are_shown_with_their_function(job, layout):
    with ThreadPoolExecutor() as pool:
        one, every = pool.map(
            lambda case: job(layout, get_stuck, *case), [([2], 8), ([0, 1, 2], 2)]
        )
    frames = r"""\), most recent call last:
    File ".*script.py", line \d+, in <module>
    File ".*script.py", line 15, in get_stuck
    File ".*script.py", line 9, in load_batch
(    .*\n)*    \w*sleep \(libc"""
    assert re.search(r"rank 2 \(.*" + frames, one.err)
    assert re.search(r"ranks 0-1 .*\n.*\n.*line 16, in get_stuck", one.err)
    assert one.err.count("has waited") == 1
    assert re.search(r"ranks 0-2 \(.*" + frames, every.err)
    assert every.err.count("no rank has entered a collective") == 1


def block_in_system_calls():
    import ctypes
    import subprocess

    import distinit

    def write_to_slow_reader():
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        child = subprocess.Popen("sleep 1; wc -c", shell=True, **options)
        child.stdin.write(bytes(1 << 20))
        child.stdin.close()
        return int(child.stdout.read())

    def wait_in_poll():
        return ctypes.CDLL(None).poll(None, 0, 1000)

    dist = distinit.init(seed=1, collective_timeout=0.2)
    received = write_to_slow_reader()
    distinit.barrier(dist)
    return received, wait_in_poll()


def test_a_look_at_a_stack_does_not_cut_a_system_call_short(job):
    outcome = job(1, block_in_system_calls)
    assert outcome.results == [[1 << 20, 0]]
    assert re.search(r"in write_to_slow_reader\n    \w*write \(libc", outcome.err)
    assert re.search(r"in wait_in_poll\n(    .*\n)*    \w*poll \(libc", outcome.err)


def keep_busy():
    import time

    import distinit

    class Item:
        def __lt__(self, _other):
            return False

    dist = distinit.init(seed=1, collective_timeout=0.1)
    items = [Item()] * 999
    for _ in range(200):
        end = time.monotonic() + 0.5
        # This enters the interpreter's loop from C all the time.
        while time.monotonic() < end:
            sorted(items)
        distinit.barrier(dist)


@pytest.mark.slow
def test_a_busy_rank_survives_many_looks_at_its_stack(job):
    err = job(1, keep_busy).err
    assert err.count("in keep_busy") >= err.count("no rank has entered") - 2 > 50


def load(library):
    import ctypes

    import distinit

    distinit.init(seed=1, collective_timeout=1)
    ctypes.CDLL(library)


@pytest.mark.slow
def test_a_rank_that_holds_the_loaders_lock_shows_its_python_frames(job, run, tmp_path):
    source = "#include <unistd.h>\nint slept = sleep(9);\n"
    run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "slow.so"], input=source)
    assert "line 7, in load" in job(2, load, str(tmp_path / "slow.so")).err


def stop_at_signal():
    import multiprocessing
    import os
    import signal
    import time

    import distinit

    dist = distinit.init(seed=1, stop_signals=[signal.SIGTERM, "usr1"])
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
    worker.start()
    os.system(f"kill -TERM {worker.pid}")
    worker.join(0.2)
    has_survived = worker.is_alive()
    worker.terminate()
    worker.join()

    answers = []
    for step in range(4):
        if (dist.rank, step) == (1, 2):
            signal.raise_signal(signal.SIGTERM)
        answers.append(distinit.should_stop(dist))
    signal.signal(signal.SIGUSR1, print)
    distinit.should_stop(dist)
    return dist.options["stop_signals"], answers, has_survived, worker.exitcode


def test_a_signal_stops_all_ranks_and_only_the_rank_ends_its_workers(job):
    outcome = job(2, stop_at_signal)
    assert outcome.results == [["TERM,USR1", [False, False, True, True], True, -15]] * 2
    assert outcome.err.count("got SIGTERM") == 1
    assert outcome.err.count("cannot see SIGUSR1") == 1
