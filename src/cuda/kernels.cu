#include "device/kernels.hpp"
#include "device/state_kernels.hpp"

// The entry points of the GPU kernels. The work of each thread is in those two headers, so that
// tests can run it on the CPU. driver.cpp looks the kernels up by name, such as "reduce_float32".

namespace distinit::detail::device {

// The launch bounds ask for 3 blocks on each multiprocessor. Without that number, the compiler
// would spill a few registers to fit one more block.
#define DISTINIT_TYPED_KERNELS(name, T)                          \
  extern "C" __global__ void __launch_bounds__(block_threads, 3) \
      reduce_##name(const __grid_constant__ ReduceTable table) { \
    run_reduce_thread<T>(table, blockIdx.x, threadIdx.x);        \
  }                                                              \
  extern "C" __global__ void __launch_bounds__(block_threads)    \
      update_##name(const __grid_constant__ UpdateTable table) { \
    run_update_thread<T>(table, blockIdx.x, threadIdx.x);        \
  }

DISTINIT_TYPED_KERNELS(int8, std::int8_t)
DISTINIT_TYPED_KERNELS(int16, std::int16_t)
DISTINIT_TYPED_KERNELS(int32, std::int32_t)
DISTINIT_TYPED_KERNELS(int64, std::int64_t)
DISTINIT_TYPED_KERNELS(uint8, std::uint8_t)
DISTINIT_TYPED_KERNELS(uint16, std::uint16_t)
DISTINIT_TYPED_KERNELS(uint32, std::uint32_t)
DISTINIT_TYPED_KERNELS(uint64, std::uint64_t)
DISTINIT_TYPED_KERNELS(float16, Float16)
DISTINIT_TYPED_KERNELS(bfloat16, BFloat16)
DISTINIT_TYPED_KERNELS(float32, float)
DISTINIT_TYPED_KERNELS(float64, double)

// A tensor's hash is the integer sum of its threads' shares, so the order of the atomic additions
// does not matter. Each warp of 32 threads adds up its shares first.
extern "C" __global__ void __launch_bounds__(block_threads)
    hash(const __grid_constant__ HashTable table) {
  const HashTable::Row& row = row_of(table.rows, table.row_count, blockIdx.x);
  unsigned long long share = run_hash_thread(table, row, blockIdx.x, threadIdx.x);
  for (int distance = 16; distance > 0; distance /= 2)
    share += __shfl_down_sync(~0U, share, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(pointer_to<unsigned long long>(row.sum), share);
}

extern "C" __global__ void __launch_bounds__(block_threads)
    copy(const __grid_constant__ CopyTable table) {
  run_copy_thread(table, blockIdx.x, threadIdx.x);
}

}  // namespace distinit::detail::device
