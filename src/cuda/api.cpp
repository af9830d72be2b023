// Implements <distinit/cuda.hpp>: device selection, the NCCL communicators that a program may use
// itself, and copies of device tensors in host memory.

#include <distinit/cuda.hpp>

#include "device/shared_communicators.hpp"

namespace distinit::cuda {

namespace core = detail::device;

int device(const Context& dist, int index) { return core::ordinal_of(dist, index); }

void bind_thread(const Context& dist, int index) { core::bind_thread(dist, index); }

ncclComm_t Communicator::handle() const noexcept { return static_cast<ncclComm_t>(comm_->handle); }

int Communicator::rank() const noexcept { return comm_->rank; }

int Communicator::size() const noexcept { return static_cast<int>(members().size()); }

const std::vector<int>& Communicator::members() const noexcept { return comm_->members; }

void Communicator::check(ncclResult_t result) const { core::wait_until_queued(*comm_, result); }

void Communicator::synchronize(cudaStream_t stream) const {
  // NCCL may launch from a thread of its own, whose per-thread stream is not the caller's. The
  // legacy stream waits for both.
  core::wait_until_done(*comm_, stream == cudaStreamPerThread ? cudaStreamLegacy : stream);
}

Communicator world_communicator(const Context& dist) {
  return Communicator(core::shared_communicator(dist, core::Scope::world));
}

Communicator host_communicator(const Context& dist) {
  return Communicator(core::shared_communicator(dist, core::Scope::host));
}

HostCopy::HostCopy(const Context& dist, std::span<const TensorView> tensors, cudaStream_t stream)
    : tensors_(tensors.begin(), tensors.end()) {
  std::size_t bytes = 0;
  for (const TensorView& tensor : tensors) bytes += tensor.data.size();
  const core::OwnGpu& gpu = core::OwnGpu::of(dist);
  const core::DeviceGuard current(dist);
  bytes_ = core::pinned_memory(gpu, bytes);

  std::byte* next = bytes_.get();
  for (TensorView& tensor : tensors_) {
    if (!tensor.data.empty())
      gpu.driver().copy(detail::address_of(next), detail::address_of(tensor.data.data()),
                        tensor.data.size(), stream);
    tensor.data = {next, tensor.data.size()};
    next += tensor.data.size();
  }
  gpu.driver().synchronize(stream);
}

}  // namespace distinit::cuda
