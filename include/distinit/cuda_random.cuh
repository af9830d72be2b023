#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <distinit/error.hpp>
#include <distinit/random.hpp>
#include <span>
#include <string>

// Compile this header with nvcc. Your own kernel needs only <distinit/random.hpp>: pass it a
// `RandomStream` and a distribution. `random.peek(i, distribution)` then gives the value that the
// host would draw for element i.

namespace distinit::detail::cuda {

template <class Map>
__global__ void fill_kernel(RandomStream random, Distribution<Map> distribution,
                            typename Map::Value* values, std::size_t count) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) values[i] = random.peek(i, distribution);
}

}  // namespace distinit::detail::cuda

namespace distinit::cuda {

/// `random.fill(values, distribution)` for memory of the current device, with the same values.
/// Queues the kernel on `stream`, and advances `random`. Throws if the kernel cannot be launched.
template <class Map>
void fill(RandomStream& random, std::span<typename Map::Value> values,
          detail::Distribution<Map> distribution, cudaStream_t stream) {
  if (values.empty()) return;
  constexpr unsigned threads = 256;
  auto* data = values.data();
  std::size_t count = values.size();
  void* arguments[] = {&random, &distribution, &data, &count};
  const auto blocks = static_cast<unsigned>((count + threads - 1) / threads);
  const cudaError_t code = cudaLaunchKernel(detail::cuda::fill_kernel<Map>, blocks, threads,
                                            arguments, /*sharedMem=*/0, stream);
  if (code != cudaSuccess) {
    throw Error(ErrorKind::system, std::string("cuda::fill failed: ") + cudaGetErrorString(code));
  }
  random.discard(count);
}

template <class Map>
void fill(RandomStream&& random, std::span<typename Map::Value> values,
          detail::Distribution<Map> distribution, cudaStream_t stream) {
  fill(random, values, distribution, stream);
}

}  // namespace distinit::cuda
