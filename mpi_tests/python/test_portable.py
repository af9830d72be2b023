"""The option `portable` in Python, and `check --cpus`, as far as they need no emulator."""

import platform
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="portable is for x86-64")


def kernels_after_init(numpy_first, portable):
    import ctypes
    import os
    import sys

    if numpy_first:
        import numpy
    print("started", file=sys.stderr, flush=True)
    import distinit

    distinit.init(seed=1, gpus="none", portable=portable)
    import numpy

    features = numpy._core._multiarray_umath.__cpu_features__
    is_replaced = hasattr(ctypes.CDLL(None), "vmsSqrt")
    return [is_replaced, os.environ.get("MKL_CBWR"), portable and features["X86_V4"]]


def test_python_restarts_only_if_numpy_came_first(job):
    for numpy_first in (False, True):
        outcome = job(1, kernels_after_init, numpy_first, True)
        assert outcome.results == [[True, "COMPATIBLE", False]]
        assert outcome.err.count("started") == 1 + numpy_first


def test_nothing_is_set_or_loaded_without_the_option(job):
    outcome = job(1, kernels_after_init, True, False)
    assert outcome.results == [[False, None, False]]
    assert outcome.err.count("started") == 1


def test_too_late_on_one_rank_is_an_error_on_all_and_exec_is_in_time(job, run, build):
    def late():
        import os
        import threading

        import distinit

        if (os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]) == "1":
            import numpy  # noqa: F401

            threading.Timer(0.5, int).start()
        try:
            distinit.init(seed=1, gpus="none", portable=True)
        except distinit.Error as error:
            return str(error)

    first, second = job(2, late).results
    assert first == second
    assert "rank 1" in first
    assert "too late: numpy is imported already" in first
    assert "other threads run" in first

    script = "import numpy, distinit; print(distinit.init().options['portable'])"
    remedy = [build / "bin/distinit", "exec", "--mpi-program", "--portable", "--gpus", "none", "--"]
    # From standard input, Python cannot be restarted.
    assert run([*remedy, sys.executable, "-"], input=script).out == "on\n"


def test_an_openblas_that_was_loaded_before_is_switched(job):
    def switched():
        import ctypes

        import distinit

        library = ctypes.CDLL("libopenblas.so.0")
        library.gotoblas_corename.restype = ctypes.c_char_p
        older = ctypes.addressof(ctypes.c_char.in_dll(library, "gotoblas_NEHALEM"))
        ctypes.c_void_p.in_dll(library, "gotoblas").value = older
        before = library.gotoblas_corename().decode()
        distinit.init(seed=1, gpus="none", portable=True)
        return [before, library.gotoblas_corename().decode()]

    assert job(1, switched).results == [["Nehalem", "Haswell"]]


def test_a_second_init_cannot_turn_it_on(dist):
    import distinit

    with pytest.raises(distinit.Error, match="portable comes too late"):
        distinit.init(portable=True)


def test_the_kernels_keep_to_their_matrix_and_to_a_small_stack(job):
    def factorize():
        import ctypes
        import threading

        import distinit

        distinit.init(seed=1, gpus="none", portable=True)
        import numpy as np

        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
        process = ctypes.CDLL(None)
        # Column-major: a matrix of 2 by 2 in rows of 3. A conversion would change a signalling NaN.
        matrix = np.array([4, 2, 0, 0, 10, 0], "float32")
        matrix.view("uint32")[[2, 3, 5]] = 0x7F800001
        product = np.zeros(1, "float32")
        one, two, three, info = (ctypes.byref(ctypes.c_int(n)) for n in (1, 2, 3, 9))
        unit, data = ctypes.byref(ctypes.c_float(1)), ctypes.c_void_p(matrix.ctypes.data)

        def work():
            process.spotrf_(b"L", two, data, three, info)
            result = ctypes.c_void_p(product.ctypes.data)
            process.sgemm_(b"N", b"N", one, one, two, unit, data, one, data, two, unit, result, one)

        threading.stack_size(128 * 1024)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        return [[*matrix[[0, 1, 4]].tolist(), product.item()], matrix.view("uint32")[2:4].tolist()]

    assert job(1, factorize, flags=["-W", "error"]).results == [[[2, 1, 3, 5], [0x7F800001] * 2]]


def test_check_gives_it_to_any_program(run, build, tmp_path):
    command = [build / "bin/distinit", "check", "--portable", "--launcher", "env N={ranks}"]
    script = 'test "$MKL_CBWR" = COMPATIBLE && echo "$LD_PRELOAD" >out'
    run([*command, "--layouts", "1", "--output", "out", "--", "sh", "-c", script], cwd=tmp_path)


def test_a_variable_that_defeats_it_stops_exec(run, build):
    command = [build / "bin/distinit", "exec", "--portable", "--", "echo", "ran"]
    outcome = run(command, status=2, variables={"MKL_CBWR": "AVX512"})
    assert "MKL_CBWR is set to 'AVX512'; unset it" in outcome.err
    assert not outcome.out


def test_check_names_the_emulator_that_is_missing(run, build):
    command = [build / "bin/distinit", "check", "--cpus", "native,Haswell", "--", "/bin/true"]
    assert "the package qemu-user" in run(command, status=2, variables={"PATH": "/nowhere"}).err
