#pragma once

#include <optional>
#include <string>
#include <vector>

#include "trace/compare.hpp"

namespace distinit::cli {

struct Cause {
  /// For scripts: "seed", "threads", "hardware", "libraries", "variables", "options", "sum_order",
  /// "race", "rank_dependent", "unseeded", "stops_early" or "calls".
  std::string kind;
  std::string text;

  friend bool operator==(const Cause&, const Cause&) = default;
};

/// Why the run with header `found` may differ from the one with `expected`, the likeliest first.
/// `first` is missing if only an output file differs.
[[nodiscard]] std::vector<Cause> likely_causes(const TraceHeader& expected,
                                               const TraceHeader& found,
                                               const std::optional<Difference>& first);

[[nodiscard]] bool is_portable(const TraceHeader& header);

/// For runs that differ in nothing but the CPU.
[[nodiscard]] Cause cause_in_cpu(bool has_portable);

}  // namespace distinit::cli
