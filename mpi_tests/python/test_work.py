"""Operations in flight, and what becomes of those that nobody waits for."""

import pytest

LIMIT = {"timeout": 300}
# With its defaults, malloc unmaps a large array when it is freed. A later use of it then crashes.
DEFAULT_MALLOC = {"GLIBC_TUNABLES": ""}


def test_work_advances_alone_in_any_order_and_keeps_its_arrays(job):
    def rank():
        import logging
        import time
        import weakref
        from pathlib import Path

        import numpy as np

        import distinit

        dist = distinit.init(seed=1, collective_timeout=120)
        after, before = (dist.rank + 1) % 3, (dist.rank - 1) % 3
        logged = []
        handler = logging.Handler()
        handler.emit = lambda record: logged.append(record.getMessage())
        logging.getLogger("distinit").addHandler(handler)

        def sleep_until(condition):
            end = time.monotonic() + 100
            while not condition():
                assert time.monotonic() < end
                time.sleep(0.01)

        groups = [dist, dist.split(0, -dist.rank)] * 3
        works = [distinit.allgather_async(group, np.full(5000, dist.rank)) for group in groups]
        firsts = [work.wait()[::5000].tolist() for work in reversed(works)]
        assert firsts == [[2, 1, 0], [0, 1, 2]] * 3
        assert works[0].test()
        assert works[0].wait() is works[0].wait()

        # Rank 0 makes no call until the others have their sum, which needs its part.
        if dist.rank > 0:
            sleep_until(Path("started").exists)
        work = distinit.allreduce_async(dist, np.ones(300_000))
        if dist.rank == 0:
            assert work.test() is False
            Path("started").touch()
            sleep_until(Path("summed").exists)
        sleep_until(work.test)
        Path("summed").touch()
        assert (work.wait() == 3).all()

        # A ring of bare statements, in which no send can finish before the barrier.
        message = np.full(300_000, dist.rank)
        sent = weakref.ref(message)
        distinit.send_async(dist, message, after)
        del message
        assert sent() is not None
        distinit.barrier(dist)
        assert (distinit.receive(dist, np.empty(300_000, int), before) == before).all()
        alone = dist.split(dist.rank)
        sleep_until(lambda: distinit.barrier(alone) or sent() is None)

        total = distinit.TreeSum(dist, 3, 1, "float64")
        total.add(dist.rank, np.ones(1))
        if dist.rank > 0:
            sleep_until(Path("refused").exists)
        work = total.finish_scatter_async()
        if dist.rank == 0:
            try:
                total.add(0, np.ones(1))
            except distinit.Error as error:
                assert "wait for its Work first" in str(error)
                Path("refused").touch()
        del total
        assert work.wait().tolist() == ([3] if dist.rank == 0 else [])

        assert logged == []
        distinit.allreduce_async(dist, np.ones(1 + dist.rank))
        distinit.barrier(dist)
        return logged

    for [message] in job(3, rank, **LIMIT).results:
        assert "dropped without wait()" in message
        assert "of 3 float64" in message


def test_a_continuation_runs_when_its_work_finishes_or_times_out_although_nobody_waits(job):
    def rank():
        import queue

        import numpy as np

        import distinit
        from distinit import _continuations

        dist = distinit.init(seed=1, collective_timeout=1)
        outcomes = queue.Queue()

        def receive_twice():
            try:
                for _ in range(2):
                    work = distinit.receive_async(dist, np.empty(1, int), 0)
                    while not work.test():
                        outcomes.put("suspended")
                        yield work
                    outcomes.put(work.wait().item())
            except distinit.Error as error:
                outcomes.put(error.kind.name)

        def next_outcome():
            while (outcome := outcomes.get(timeout=100)) == "suspended":
                pass
            return outcome

        _continuations.start(receive_twice())
        assert outcomes.get(timeout=100) == "suspended"
        distinit.send_async(dist, np.array([7]), 0)
        return [next_outcome(), next_outcome()]

    assert job(None, rank, **LIMIT).results == [[7, "timeout"]]


def test_a_dropped_work_has_no_deadline(job):
    def rank():
        import time

        import numpy as np

        import distinit

        dist = distinit.init(seed=1, collective_timeout=1)
        distinit.send_async(dist, np.arange(3), 0)
        for _ in range(15):
            distinit.barrier(dist)
            time.sleep(0.1)
        return distinit.receive(dist, np.empty(3, int), 0).tolist()

    outcome = job(None, rank, **LIMIT)
    assert (outcome.results, outcome.err) == ([[0, 1, 2]], "")


@pytest.mark.parametrize("finalizes", [False, True])
def test_a_clean_exit_finishes_what_is_in_flight_and_logs_its_errors(job, finalizes):
    def rank(finalizes):
        import atexit
        import sys
        import time
        from pathlib import Path

        import numpy as np

        import distinit

        dist = distinit.init(seed=1, collective_timeout=120)
        found = None
        if dist.rank == 0:
            distinit.send_async(dist, np.full(5_000_000, 7), 1)
            sys.modules["__main__"].kept = distinit.allreduce_async(dist, np.ones(2**22), name="a")
            distinit.barrier_async(dist, name="one name")
            Path("leaving").touch() if finalizes else atexit.register(Path("leaving").touch)
        else:
            while not Path("leaving").exists():
                time.sleep(0.01)
            time.sleep(1)
            received = distinit.receive(dist, np.empty(5_000_000, int), 0)
            summed = distinit.allreduce(dist, np.ones(2**22), name="a")
            found = [int(received.sum()), summed.sum()]
            try:
                distinit.barrier(dist, name="another name")
            except distinit.Error as error:
                found.append(error.kind.name)
        if finalizes:
            distinit.finalize()
        return found

    outcome = job(2, rank, finalizes, variables=DEFAULT_MALLOC, **LIMIT)
    assert outcome.results == [None, [35_000_000, 2**23, "mismatch"]]
    assert outcome.err.count("dropped without wait()") == 1
    assert "'another name'" in outcome.err


def test_an_uncaught_exception_with_work_in_flight_ends_the_job(job):
    def rank():
        import numpy as np

        import distinit

        dist = distinit.init(seed=1, collective_timeout=200)
        if dist.rank == 0:
            distinit.receive_async(dist, np.empty(5_000_000), 1)
            _held = distinit.send_async(dist, np.ones(5_000_000), 1)
            raise KeyError("plan" + "ted")
        distinit.barrier(dist)

    err = job(2, rank, variables=DEFAULT_MALLOC, status=1, timeout=150).err
    assert err.count("KeyError: 'planted'") == 1
    assert "Segmentation" not in err


def test_ctrl_c_ends_a_wait(job):
    def rank():
        import signal

        import numpy as np

        import distinit

        dist = distinit.init(seed=1, collective_timeout=200)
        work = distinit.receive_async(dist, np.empty(1), 1 - dist.rank)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(1)
        try:
            work.wait()
        except KeyboardInterrupt:
            return "interrupted"

    assert job(2, rank, timeout=150).results == ["interrupted"] * 2


@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_rank_that_ends_while_another_thread_waits_ends_the_job(job, is_daemon):
    def rank(is_daemon):
        import threading
        import time

        import numpy as np

        import distinit

        dist = distinit.init(seed=1)
        if dist.rank == 1:
            distinit.barrier(dist)
        arguments = (dist, np.empty(1), 1)
        threading.Thread(target=distinit.receive, args=arguments, daemon=is_daemon).start()
        time.sleep(1)
        if not is_daemon:
            raise KeyError("planted")

    outcome = job(2, rank, is_daemon, status=1, timeout=150)
    assert "while another thread was in a collective" in outcome.err
    assert "terminate called" not in outcome.err


def test_a_message_must_match_in_shape_and_in_a_type_that_travels_as_bytes(job):
    def rank():
        import numpy as np

        import distinit

        dist = distinit.init(seed=1, collective_timeout=120)
        assert {dist.world: 1}[dist] == 1
        assert dist.world != dist.local
        outcomes = []
        for pair in [
            (np.ones((2, 3)), np.zeros((3, 2))),
            (np.ones(2, np.complex64), np.zeros(1, np.complex128)),
            (np.ones((2, 3), np.complex64), np.zeros((2, 3), np.complex64)),
        ]:
            try:
                (distinit.send, distinit.receive)[dist.rank](dist, pair[dist.rank], 1 - dist.rank)
                outcomes.append(bool((pair[dist.rank] == 1).all()))
            except distinit.Error as error:
                outcomes.append(error.kind.name)
        return outcomes

    assert job(2, rank, **LIMIT).results == [["mismatch", "mismatch", True]] * 2
