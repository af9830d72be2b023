#include <distinit/cuda.hpp>

#include "cuda/device.hpp"

namespace distinit::cuda {

HostCopy::HostCopy(const Context& dist, std::span<const TensorView> tensors, cudaStream_t stream)
    : tensors_(tensors.begin(), tensors.end()) {
  std::size_t bytes = 0;
  for (const TensorView& tensor : tensors) bytes += tensor.data.size();
  bytes_ = std::make_unique_for_overwrite<std::byte[]>(bytes);

  const detail::cuda::DeviceScope scope(dist);
  std::byte* next = bytes_.get();
  for (TensorView& tensor : tensors_) {
    detail::cuda::queue_copy(dist, next, tensor.data.data(), tensor.data.size(), stream);
    tensor.data = {next, tensor.data.size()};
    next += tensor.data.size();
  }
  detail::cuda::wait_for_copies(dist, stream);
}

}  // namespace distinit::cuda
