#pragma once

#include <distinit/detail/device.hpp>
#include <string_view>

#include "device/gpu.hpp"

namespace distinit::detail::device {

/// Returns the address for a result of `bytes`, and allocates it if the caller has asked for that.
/// Throws if the caller's buffer has another size. `kind` names the operation in that error.
[[nodiscard]] inline Address place_result(const OwnGpu& gpu, const Destination& destination,
                                          std::size_t bytes, DType dtype, std::string_view kind) {
  if (destination.fresh != nullptr) return (*destination.fresh = Memory(gpu, bytes)).address();
  if (destination.bytes.size() != bytes) {
    fail_input(
        "{}: this rank's result has {} elements, but the buffer for it has {}; give it that size",
        kind, bytes / size_of(dtype), destination.bytes.size() / size_of(dtype));
  }
  return address_of(destination.bytes.data());
}

}  // namespace distinit::detail::device
