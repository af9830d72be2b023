#pragma once

#include <algorithm>
#include <cstddef>
#include <distinit/detail/core.hpp>
#include <span>

#include "support/buffer.hpp"

namespace distinit::detail {

/// The result of an operation on the host. Its memory outlives a fault.
struct HostResult {
  [[nodiscard]] Result result() {
    return {this,
            [](void* owner, std::size_t size) -> void* {
              auto& self = *static_cast<HostResult*>(owner);
              self.bytes = self.offered;
              if (size > 0 && size == self.offered.size()) return self.bytes.data();
              // An empty result needs an address too.
              self.bytes = {self.buffer.room_for<std::byte>(std::max<std::size_t>(size, 1)), size};
              return self.bytes.data();
            },
            offered};
  }

  /// The caller's memory, which takes the result if it has just its size.
  std::span<std::byte> offered;
  Buffer buffer;
  std::span<std::byte> bytes;
};

}  // namespace distinit::detail
