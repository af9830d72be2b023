#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstdint>
#include <string>
#include <vector>

// Interrupts a thread of this process for a moment, to see where it is.

namespace distinit::detail {

/// It is ignored by default, so one that comes late does no harm. Our handler is installed only
/// during a capture.
inline constexpr int capture_signal = SIGURG;

struct Capture {
  /// Addresses within the instructions that are running, innermost first.
  std::vector<std::uintptr_t> addresses{};
  /// What Python's faulthandler has written.
  std::string python{};
  /// Why there is neither.
  std::string problem{};
};

/// Loads the unwinder, which a signal handler must not do.
void prepare_captures();

/// For one caller at a time.
[[nodiscard]] Capture capture_thread(pid_t thread);

/// Says that Python's faulthandler handles `capture_signal`, and writes to the pipe that this end
/// reads. It must not block. -1 takes that back.
void read_python_frames_from(int pipe);

}  // namespace distinit::detail
