#pragma once

#include <algorithm>
#include <cstddef>
#include <distinit/detail/core.hpp>
#include <span>

#include "support/buffer.hpp"

namespace distinit::detail {

/// Host memory for a result whose size becomes known only during the operation. Pass `result()` to
/// the operation, and read `bytes` afterwards. The memory stays valid after a fault, when MPI may
/// still write to it.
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

  /// The caller's own memory. The result goes there if it has exactly this size, and otherwise into
  /// `buffer`.
  std::span<std::byte> offered;
  Buffer buffer;
  std::span<std::byte> bytes;
};

}  // namespace distinit::detail
