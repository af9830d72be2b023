"""Sums of arrays on the mock GPUs, whose memory the host cannot touch."""

import pytest


def sum_on(device, runtime_path):
    import ctypes

    import numpy as np

    import distinit

    dist = distinit.init(seed=1, log_level="error")
    runtime = ctypes.CDLL(runtime_path)
    ctypes.CDLL("libnccl.so.2")  # Else one from pip would come before the mock.
    pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.argtypes = [ctypes.py_object, ctypes.c_char_p]
    pointer_in.restype = ctypes.POINTER(ctypes.c_uint64)

    class GpuArray:
        def __init__(self, values):
            self.host, self.address = values, ctypes.c_void_p()
            assert (
                runtime.cudaMalloc(ctypes.byref(self.address), ctypes.c_size_t(values.nbytes)) == 0
            )
            self.copy(self.address, values.ctypes)

        def copy(self, to, source):
            assert (
                runtime.cudaMemcpyAsync(to, source, ctypes.c_size_t(self.host.nbytes), 4, None) == 0
            )
            assert runtime.cudaStreamSynchronize(None) == 0

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self):
            # Like TensorFlow's, it takes no arguments.
            # It gives the host array's description, with another address and device.
            capsule = self.host.__dlpack__()
            tensor = pointer_in(capsule, b"dltensor")
            tensor[0], tensor[1] = self.address.value, 2
            return capsule

    def fetched(array):
        if isinstance(array, GpuArray):
            array.copy(array.host.ctypes, array.address)
        return getattr(array, "host", array)

    placed = GpuArray if device == "cuda" and dist.gpus else np.asarray
    stream = distinit.RandomStream(dist, "leaves")

    def leaf_values(leaf):
        return placed(stream.for_leaf(0, leaf).fill(np.empty(99, "float32"), distinit.Normal()))

    total = distinit.TreeSum(dist, 5, [99, 99], device=device)
    for leaf in total.my_leaves():
        total.add(leaf, [leaf_values(leaf), leaf_values(leaf + 5) if leaf % 2 else None])
    totals = total.finish([leaf_values(0), leaf_values(0)])
    reduced = leaf_values(dist.rank)
    distinit.allreduce_sum(dist, reduced, device=device)

    if distinit.exact_sum(dist, not dist.gpus) == 0:
        again = distinit.allreduce(dist, leaf_values(dist.rank))
        assert (fetched(again) == fetched(reduced)).all()

    for leaf in total.my_leaves():
        values = leaf_values(leaf)
        total.add(leaf, [values, None])
        if placed is GpuArray:
            # It can be reused at once, on any stream.
            other = ctypes.c_void_p()
            assert runtime.cudaStreamCreateWithFlags(ctypes.byref(other), 1) == 0
            assert runtime.cudaMemsetAsync(values.address, 0, ctypes.c_size_t(4), other) == 0
    shard = total.finish_scatter_async().wait()
    # With a rank on the CPU, device memory meets host memory in these.
    largest = distinit.allreduce_async(dist, leaf_values(dist.rank), "max")
    shared = leaf_values(dist.rank)
    distinit.broadcast(dist, shared, root=1)
    joined = [
        distinit.allgather(dist, values)
        for values in (
            shard,
            leaf_values(dist.rank),
            distinit.alltoall(dist, leaf_values(dist.rank)),
        )
    ]

    if placed is GpuArray:
        for wrong, array in [(total, np.ones(99, "f")), (distinit.TreeSum(dist, 5, 99), reduced)]:
            try:
                wrong.add(wrong.my_leaves()[0], array)
            except distinit.Error as error:
                assert "a leaf is not" in str(error)
            else:
                raise AssertionError("an array in the wrong memory was taken")
    return [
        distinit.fingerprint(fetched(array))
        for array in [*totals, reduced, largest.wait(), shared, *joined]
    ]


@pytest.mark.parametrize("gpus", [4, 2], ids=["by NCCL", "beside a rank on the CPU"])
def test_gpus_give_the_bits_of_the_host(job, build, gpus):
    mocks = build / "mpi_tests/mocks"
    runtime = next(mocks.glob("cuda/libcudart.so"), None)
    if runtime is None:
        pytest.skip("this build has no CUDA")
    variables = {"LD_LIBRARY_PATH": f"{mocks}/nvml:{mocks}/cuda", "MOCK_GPUS": gpus}
    on_host, on_gpus = (
        job(3, sum_on, device, str(runtime), variables=variables).results
        for device in ("cpu", "cuda")
    )
    assert on_gpus == on_host == [on_host[0]] * 3
    assert len(set(on_host[0])) == 8


def gpu_in_the_manifest():
    import ctypes

    import distinit

    dist = distinit.init(seed=1, deterministic=True)
    # A framework has done this by the time that it has tensors on a GPU.
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    return distinit._core.manifest_of_job(dist, 1, True)["gpu"]


def test_the_manifest_tells_gpus_apart_by_their_multiprocessors(job, build):
    mocks = build / "mpi_tests/mocks"
    if not (mocks / "cuda/libcudart.so").exists():
        pytest.skip("this build has no CUDA")
    variables = {
        "LD_LIBRARY_PATH": f"{mocks}/nvml:{mocks}/cuda",
        "MOCK_GPUS": 2,
        "MOCK_SM_COUNTS": "132,114",
    }
    kinds = job(2, gpu_in_the_manifest, variables=variables).results
    assert kinds == [f"GPU 'Mock GPU' with {count} SMs" for count in (132, 114)]
