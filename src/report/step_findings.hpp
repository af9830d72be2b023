#pragma once

#include <string>
#include <vector>

#include "report/findings.hpp"

// The sentences of a report on traces from `check --torch`.

namespace distinit::cli {

/// One line that says where the run diverges. Empty if the run passes.
[[nodiscard]] std::string brief_of(const StepComparison& comparison);

[[nodiscard]] std::vector<Finding> findings_of(const StepComparison& comparison);

}  // namespace distinit::cli
