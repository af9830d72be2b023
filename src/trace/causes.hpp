#pragma once

#include <optional>
#include <string>
#include <vector>

#include "trace/cause_table.hpp"
#include "trace/compare.hpp"

namespace distinit::cli {

/// Guesses why two audited runs differ, from their headers and from the `first` pair of records
/// that differ. `first` is missing if only an output file differs. The likeliest cause comes first.
[[nodiscard]] std::vector<Cause> likely_causes(const TraceHeader& expected,
                                               const TraceHeader& found,
                                               const std::optional<Difference>& first);

[[nodiscard]] bool is_portable(const TraceHeader& header);

/// The cause for two runs whose settings differ only in the CPU.
[[nodiscard]] Cause cause_in_cpu(bool has_portable);

}  // namespace distinit::cli
