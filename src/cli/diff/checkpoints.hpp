#pragma once

#include <string>

namespace distinit::cli {

/// Compares two checkpoints and prints the report. Returns the exit status, or throws if they
/// cannot be compared. The work is done in src/python/tracer/distinit_tracer/checkpoints.
[[nodiscard]] int diff_checkpoints(const std::string& first, const std::string& second,
                                   bool as_json);

}  // namespace distinit::cli
