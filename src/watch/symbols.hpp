#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace distinit::detail {

/// A part is empty if it is unknown.
struct Frame {
  std::string function{};
  /// The program or library, without its folder.
  std::string module{};
  /// Such as "train.cpp:40".
  std::string source{};
};

/// Names addresses of this process. Without elfutils' libdw, only exported functions have names.
[[nodiscard]] std::vector<Frame> frames_at(std::span<const std::uintptr_t> addresses);

}  // namespace distinit::detail
