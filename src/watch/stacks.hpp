#pragma once

#include <pthread.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/roster.hpp"
#include "watch/symbols.hpp"

// Stacks in words, with the most recent call last, as Python prints them.

namespace distinit::detail {

/// The part for one thread of what faulthandler has written for all; empty if it has none.
[[nodiscard]] std::string_view python_frames_of(pthread_t thread, std::string_view all_threads);

/// `frames` are innermost first, and `python` is what faulthandler has written. A thread that
/// `is_waiting` in distinit is shown only up to its call, since it is somewhere else each moment.
[[nodiscard]] std::vector<std::string> describe_stack(std::span<const Frame> frames,
                                                      std::string_view python, bool is_waiting);

/// A rank's answer. Both have a line for each item.
struct Whereabouts {
  std::string stack{};
  std::string last_calls{};
};

/// Merges equal stacks. Those of the `late` ranks come first, and then the rarest. Each line starts
/// with a line break.
[[nodiscard]] std::string describe_job(std::span<const std::optional<Whereabouts>> ranks,
                                       std::span<const int> late, const Roster& roster);

}  // namespace distinit::detail
