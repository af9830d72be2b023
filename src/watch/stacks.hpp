#pragma once

#include <pthread.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/host_map.hpp"
#include "watch/symbols.hpp"

// Formats the ranks' stack traces for the warning about a stuck job. The most recent call comes
// last, as in Python.

namespace distinit::detail {

/// Returns one thread's part of faulthandler's output for all threads, or "" if it has none.
[[nodiscard]] std::string_view python_frames_of(pthread_t thread, std::string_view all_threads);

/// Merges a thread's native `frames`, innermost first, with its `python` frames from faulthandler.
/// If the thread `is_waiting` in distinit, the frames inside distinit are dropped, since they
/// change at every moment.
[[nodiscard]] std::vector<std::string> describe_stack(std::span<const Frame> frames,
                                                      std::string_view python, bool is_waiting);

/// A rank's answer to a stack request. Each text has one line for each frame or call.
struct RankStack {
  std::string stack{};
  std::string last_calls{};
};

/// Lists all ranks' stacks, and merges equal ones. Those of the `late` ranks come first, and then
/// the rarest. A rank without a value has not answered. Each line of the result starts with a line
/// break.
[[nodiscard]] std::string describe_job(std::span<const std::optional<RankStack>> ranks,
                                       std::span<const int> late, const HostMap& host_map);

}  // namespace distinit::detail
