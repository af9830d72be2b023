#include <cstdint>

#include "cuda/chain.hpp"

namespace distinit::detail::cuda {
namespace {

constexpr unsigned block_threads = 256;

__global__ void __launch_bounds__(block_threads) add_chain(const __grid_constant__ Chain chain) {
  run_chain_thread(chain, std::size_t{blockIdx.x} * block_threads + threadIdx.x);
}

bool is_aligned(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % vector_bytes == 0;
}

}  // namespace

cudaError_t launch_chain(Chain chain, void* stream) {
  if (chain.elements == 0) return cudaSuccess;
  chain.aligned = is_aligned(chain.last) && is_aligned(chain.result);
  for (int i = 0; i < chain.partial_count; ++i) chain.aligned &= is_aligned(chain.partials[i]);

  const std::size_t lanes = chain.aligned ? vector_bytes / size_of(wide_type(chain.last_type)) : 1;
  const std::size_t block_elements = block_threads * lanes;
  const auto blocks = static_cast<unsigned>((chain.elements + block_elements - 1) / block_elements);
  void* arguments[] = {&chain};
  // Unlike <<<>>>, this returns its own error and not one that the caller left behind.
  return cudaLaunchKernel(add_chain, blocks, block_threads, arguments, 0,
                          static_cast<cudaStream_t>(stream));
}

}  // namespace distinit::detail::cuda
