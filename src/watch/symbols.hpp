#pragma once

#include <string>
#include <vector>

#include "support/clock.hpp"
#include "watch/capture.hpp"

namespace distinit::detail {

/// A part is empty if it is unknown.
struct Frame {
  std::string function{};
  /// The program or library, without its folder.
  std::string module{};
  /// Such as "train.cpp:40".
  std::string source{};
};

/// The frames of a captured thread, innermost first. Without elfutils' libdw there is only one.
/// It gives up at `deadline`: a thread that is stuck in loading a library holds the loader's lock.
[[nodiscard]] std::vector<Frame> frames_of(const Capture& capture, Clock::time_point deadline);

}  // namespace distinit::detail
