"""init(), and how a Python job ends."""

import sys

import pytest


def test_ranks_get_their_places_seeds_and_gpus(job, four_gpus):
    def rank():
        import os
        import random

        import distinit

        dist = distinit.init(seed=7, gpus=[3, 1], intra_op_threads=3, gpu_memory_limit="50%")
        assert distinit.init() is dist
        assert random.random() == random.Random(7 + dist.rank).random()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == dist.gpus[0].uuid
        assert os.environ["OMP_NUM_THREADS"] == "3"
        assert dist.gpus[0].memory_limit_bytes == 8 << 30
        return [dist.local_rank, dist.node_rank, dist.seed, dist.gpus[0].uuid[:12]]

    assert job("2+1", rank, variables=four_gpus).results == [
        [0, 0, 7, "GPU-00000003"],
        [1, 0, 8, "GPU-00000001"],
        [0, 1, 9, "GPU-00000003"],
    ]


@pytest.mark.parametrize(
    ("gpus", "indices"),
    [(2, [2]), (0, [0]), ("1,2", [1, 2]), (-1, []), ([], []), (None, [0, 1, 2, 3])],
)
def test_gpus_may_be_a_number_a_string_or_a_list(job, four_gpus, gpus, indices):
    def rank(gpus):
        import distinit

        return [int(gpu.uuid[4:12]) for gpu in distinit.init(seed=1, gpus=gpus).gpus]

    assert job(None, rank, gpus, variables=four_gpus).results == [indices]


def test_the_typed_options_are_the_librarys(job):
    def rank():
        from datetime import timedelta
        from pathlib import Path

        import distinit

        without_default = {"trace": Path("a b"), "seed": 2**64 - 1, "stop_signals": "USR1"}
        dist = distinit.init(init_timeout=timedelta(minutes=2), **without_default)
        assert list(dist.options) == list(distinit.Options.__annotations__)
        return dist.options

    [options] = job(None, rank).results
    assert (options["trace"], options["init_timeout"]) == ("a b", "120s")
    assert options["seed"] == str(2**64 - 1)


@pytest.mark.parametrize("is_first", [True, False])
def test_numpy_is_seeded_whenever_it_is_imported(job, is_first):
    def rank(is_first):
        import sys

        if is_first:
            import numpy.random
        import distinit

        distinit.init(seed=2**32 + 5)
        assert ("numpy" in sys.modules) == is_first
        import numpy

        assert "distinit" not in type(numpy.random.__loader__).__module__
        return numpy.random.rand() == numpy.random.RandomState(5).rand()

    assert job(None, rank, is_first).results == [True]


@pytest.mark.parametrize("memory_error", [0, 3])
def test_a_memory_limit_that_cannot_reach_jax_is_a_warning(job, four_gpus, memory_error):
    def rank():
        import sys
        import types

        import distinit

        sys.modules["jax"] = types.ModuleType("jax")
        distinit.init(seed=1, gpus=0, gpu_memory_limit="4GiB")

    outcome = job(None, rank, variables=four_gpus | {"MOCK_MEMORY_ERRORS": memory_error})
    assert ("does not reach JAX" in outcome.err) == bool(memory_error)


def test_warnings_reach_warnings_and_logging(job):
    def rank():
        import logging
        import warnings

        import distinit

        logging.basicConfig(format="logged by %(name)s: %(message)s")
        with warnings.catch_warnings(record=True) as caught:
            dist = distinit.init()
            distinit.init(seed=dist.master_seed ^ 1)
        assert {(item.category, item.filename) for item in caught} == {
            (distinit.DistinitWarning, __file__)
        }
        warnings.simplefilter("error")
        try:
            distinit.init(gpus=1)
        except distinit.DistinitWarning:
            return [str(item.message) for item in caught]

    outcome = job(None, rank, variables={"DISTINIT_SEDE": 1})
    [[unknown, ignored]] = outcome.results
    assert "did you mean DISTINIT_SEED" in unknown
    assert "is ignored" in ignored
    for message in (unknown, ignored, "drew the master seed"):
        assert outcome.err.count(f"logged by distinit: {message}") == 1


def order_of_a_set(prelude="", deterministic=True):
    import os

    print("started")
    exec(prelude)
    import distinit

    distinit.init(seed=1, deterministic=deterministic)
    return [os.environ.get("PYTHONHASHSEED"), list(set(map(str, range(50))))]


def test_deterministic_restarts_python_once_with_a_hash_seed(job):
    first, second = job(2, order_of_a_set).results
    outcome = job(None, order_of_a_set, "os.environ['PYTHONHASHSEED'] = '0'")
    assert first == second == outcome.results[0]
    assert (outcome.out, outcome.err) == ("started\n", "")
    assert job(None, order_of_a_set, "", False).results[0][1] != first[1]
    assert job(None, order_of_a_set, variables={"PYTHONHASHSEED": 9}).results[0][0] == "9"


def test_a_restart_keeps_every_tunable_of_glibc(job):
    def rank():
        import os

        import distinit

        distinit.init(seed=1, deterministic=True)
        return dict(os.environ)

    tunables = "glibc.malloc.arena_max=2:glibc.malloc.top_pad=4096:glibc.malloc.perturb=0"
    [environment] = job(None, rank, variables={"GLIBC_TUNABLES": tunables}).results
    assert "PYTHONHASHSEED" in environment
    assert environment["GLIBC_TUNABLES"] == tunables
    assert not [name for name in environment if name.startswith("glibc.")]


@pytest.mark.parametrize(
    ("prelude", "flags", "reason"),
    [
        ("os.chdir('/')", (), "script cannot be read again"),
        ("import subprocess; child = subprocess.Popen(['true'])", (), "child processes"),
        ("import threading as t; t.Thread(target=t.main_thread().join).start()", (), "threads"),
        ("", ("-i",), "interactive"),
    ],
)
def test_an_unsafe_restart_is_a_warning(job, prelude, flags, reason):
    outcome = job(None, order_of_a_set, prelude, flags=flags)
    assert outcome.results[0][0] is None
    assert reason in outcome.err
    assert "distinit exec --mpi-program" in outcome.err


@pytest.mark.parametrize("folder", [".", "/"])
@pytest.mark.parametrize("is_file", [False, True])
def test_python_is_not_restarted_in_another_folder(run, tmp_path, folder, is_file):
    source = f"import os, distinit; os.chdir({folder!r}); distinit.init(seed=1, deterministic=True)"
    (tmp_path / "script.py").write_text(source)
    words = [tmp_path / "script.py"] if is_file else ["-c", source]
    outcome = run([sys.executable, *words], cwd=tmp_path)
    assert ("changed folder" in outcome.err) == (folder == "/")


def test_python_is_restarted_beside_an_imported_pytest_and_not_under_a_running_one(job, tmp_path):
    assert job(None, order_of_a_set, "import pytest").results[0][0] == "0"
    test = tmp_path / "test_inner.py"
    test.write_text("import distinit\ndef test_start(): distinit.init(seed=1, deterministic=True)")
    outcome = job(None, order_of_a_set, f"import pytest; pytest.main([{str(test)!r}])")
    assert outcome.results[0][0] is None
    assert "under a test runner" in outcome.out


def test_a_bad_argument_is_not_called_a_flag(run):
    source = "import distinit; distinit.init(seed='abc')"
    assert "'abc' (from the program)" in run([sys.executable, "-c", source], status=None).err


def test_a_rank_that_learns_of_determinism_too_late_warns(job):
    def rank():
        import os

        import distinit

        is_zero = (os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]) == "0"
        distinit.init(seed=1, deterministic=is_zero or None)

    err = job(2, rank).err
    assert err.count("PYTHONHASHSEED was not set") == err.count("DistinitWarning: rank 1") == 1


def test_a_restart_loses_no_standard_input(run):
    script = (
        "import distinit; line = input(); distinit.init(seed=1, deterministic=True); print(line)"
    )
    assert run([sys.executable, "-c", script], input="kept\n").out == "kept\n"
    script = "import distinit; distinit.init(seed=1, deterministic=True); print('ran')"
    assert run([sys.executable, "-"], input=script).out == "ran\n"


def test_a_bad_option_on_one_rank_is_one_message(job):
    def rank():
        import os

        import distinit

        is_odd = (os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]) == "1"
        distinit.init(seed=1, gpu_overflow="spill" if is_odd else "share")

    err = job(3, rank, status=2).err
    assert err.count("gpu_overflow cannot be 'spill'") == 1
    assert "Traceback" not in err


@pytest.mark.parametrize(("failing", "named"), [([1], "rank 1"), ([0, 1, 2], "")])
def test_an_uncaught_exception_ends_the_job_with_one_traceback(job, failing, named):
    def rank(failing):
        import distinit

        dist = distinit.init(seed=1)
        if dist.rank in failing:
            raise KeyError("plan" + "ted")
        distinit.barrier(dist)

    outcome = job(3, rank, failing, status=1)
    assert outcome.err.count("Traceback") == outcome.err.count("KeyError: 'planted'") == 1
    assert named in outcome.err
    assert outcome.results == []


def test_collectives_carry_values_and_failures(job):
    def rank():
        import array

        import distinit

        dist = distinit.init(seed=1)
        values = array.array("d", [dist.rank + 1])
        distinit.allreduce_sum(dist, values)
        copied = array.array("i", [dist.rank])
        distinit.broadcast(dist, copied, root=1)
        results = [values[0], copied[0], distinit.broadcast_object(dist, {"from": dist.rank})]
        sums_on_two_lines = [
            lambda: distinit.exact_sum(dist, 1),
            lambda: distinit.exact_sum(dist, 2),
        ]
        for call in (
            lambda: distinit.on_rank_zero(dist, lambda: 1 / 0),
            lambda: distinit.Audit(dist).replicated(7, "w", {"bias": float(dist.rank)}),
            sums_on_two_lines[dist.rank],
        ):
            try:
                call()
            except distinit.Error as error:
                results.append([error.kind.name, str(error)])
        distinit.finalize()
        return results

    first, second = job(2, rank).results
    assert first == second
    assert first[:3] == [3, 1, {"from": 0}]
    assert [kind for kind, _ in first[3:]] == ["system", "divergence", "mismatch"]
    assert "ZeroDivisionError" in first[3][1]
    assert "w/bias" in first[4][1]
    assert first[5][1].count("script.py:") == 2


def test_a_wait_releases_the_gil_and_answers_ctrl_c(job):
    def rank():
        import os
        import signal
        import threading
        import time
        from pathlib import Path

        import distinit

        dist = distinit.init(seed=1)
        if dist.rank == 1:
            time.sleep(200)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            distinit.barrier(dist)
        except KeyboardInterrupt:
            Path("0.json").write_text('"interrupted"')
            raise

    assert job(2, rank, status=None).results == ["interrupted"]


def test_the_module_runs_the_command(run):
    version = run([sys.executable, "-c", "import distinit; print(distinit.__version__)"]).out
    assert run([sys.executable, "-m", "distinit", "--version"]).out == f"distinit {version}"
    run([sys.executable, "-m", "distinit", "--no-such-flag"], status=2)
