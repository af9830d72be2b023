#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/clock.hpp"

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
/// It gives up at `deadline`: a thread that is stuck in loading a library holds the loader's lock.
[[nodiscard]] std::vector<Frame> frames_at(std::vector<std::uintptr_t> addresses,
                                           Clock::time_point deadline);

}  // namespace distinit::detail
