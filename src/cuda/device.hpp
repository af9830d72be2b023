#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <distinit/context.hpp>
#include <memory>
#include <optional>
#include <string>

#include "support/hidden.hpp"

namespace distinit::detail::cuda {

/// True once `exit` has come to CUDA's own handlers, after which CUDA must not be called.
[[nodiscard]] bool cuda_is_unloading() noexcept;

/// Makes the rank's first GPU current, if it has one. Afterwards it goes back only to another GPU
/// of the rank: going back to a new thread's device 0 would leave a context there.
class DeviceScope {
 public:
  explicit DeviceScope(const Context& dist);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  std::optional<int> previous_;
};

/// Memory on the current device.
class DeviceBuffer {
 public:
  DeviceBuffer() = default;
  explicit DeviceBuffer(std::size_t bytes);

  [[nodiscard]] std::byte* data() const noexcept { return memory_.get(); }

 private:
  struct Release {
    int ordinal;
    void operator()(std::byte* memory) const noexcept;
  };
  std::unique_ptr<std::byte, Release> memory_;
};

/// Frees something of device `ordinal` from any thread, unless CUDA is unloading.
DISTINIT_HIDDEN void release_on(int ordinal, cudaError_t (*release)(void*),
                                void* resource) noexcept;

/// Why the rank's first GPU cannot work on `pointer`, or nothing if it can.
[[nodiscard]] std::optional<std::string> why_unreachable(const Context& dist, const void* pointer);

/// Copies between any two kinds of memory. On a rank without a GPU it is `memcpy`.
DISTINIT_HIDDEN void queue_copy(const Context& dist, void* to, const void* from, std::size_t bytes,
                                cudaStream_t stream);
DISTINIT_HIDDEN void wait_for_copies(const Context& dist, cudaStream_t stream);

}  // namespace distinit::detail::cuda
