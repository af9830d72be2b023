#!/usr/bin/env bash
# A program links the installed distinit::cuda and PyTorch from pip, whose NCCL is another than the
# system's. Its GradientSum gives the CPU's bits on the mock GPUs.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

packages=$("$checkout/build/python/bin/python" -c 'import site; print(site.getsitepackages()[0])')
mocks=$BUILD/mpi_tests/mocks
runtime=$(compgen -G "$mocks/cuda/libcudart.so.*") || skip "this build has no CUDA"
real=$(compgen -G "$packages/nvidia/*/lib/${runtime##*/}") || skip "PyTorch has another CUDA"

cmake --install "$BUILD" --prefix prefix >/dev/null
if readelf --dynamic "prefix/$LIBDIR/libdistinit_cuda.so" | grep -E 'NEEDED.*lib(nccl|cuda)'; then
  fail "the plug-in needs these at load time"
fi
TORCH_CUDA_ARCH_LIST=8.0 cmake -S "$checkout/mpi_tests/package/with_pytorch" -B built \
  -DCMAKE_PREFIX_PATH="$scratch/prefix;$packages/torch" --log-level ERROR
cmake --build built

on_cpu=$(launch 1 built/gradients --seed 1 --gpus none | tail -n 1)
on_gpus=(env LD_LIBRARY_PATH="$mocks/nvml:$mocks/cuda"
  LD_PRELOAD="$runtime:$mocks/cuda/libnccl.so.2:$real:$packages/nvidia/nccl/lib/libnccl.so.2"
  built/gradients)
output=$(launch 3 "${on_gpus[@]}" --seed 1 2>&1)
[[ $output == "cuda:0 with NCCL "*$'\n'"$on_cpu" ]] || fail "the CPU gave $on_cpu, and the GPUs $output"
expect_same_bits "${on_gpus[@]}"
