#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace distinit::detail {

inline constexpr std::size_t cache_line_bytes = 64;

[[nodiscard]] inline std::size_t bytes_into_line(const void* place) {
  return reinterpret_cast<std::uintptr_t>(place) % cache_line_bytes;
}

/// Returns how many of `count` values lie before the next cache line boundary. A loop that handles
/// these values separately then has no vector access that spans two cache lines.
template <class T>
[[nodiscard]] std::size_t values_before_line(const T* values, std::size_t count) {
  return std::min(count,
                  (cache_line_bytes - bytes_into_line(values)) % cache_line_bytes / sizeof(T));
}

}  // namespace distinit::detail
