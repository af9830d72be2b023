#pragma once

#include <string>
#include <vector>

#include "support/clock.hpp"
#include "watch/capture.hpp"

namespace distinit::detail {

/// One frame of a native stack trace. A field is empty if it is unknown.
struct Frame {
  std::string function{};
  /// The program or library, without its folder.
  std::string module{};
  /// Such as "train.cpp:40".
  std::string source{};
};

/// Returns the frames of a captured thread, innermost first. Without elfutils' libdw there is only
/// one. It gives up at `deadline`, since a thread that is stuck in dlopen holds a lock that the
/// lookup needs.
[[nodiscard]] std::vector<Frame> frames_of(const Capture& capture, Clock::time_point deadline);

}  // namespace distinit::detail
