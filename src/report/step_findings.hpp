#pragma once

#include <string>
#include <vector>

#include "report/findings.hpp"

// The words of `check --torch`.

namespace distinit::cli {

/// Where the run goes wrong. Empty if it passes.
[[nodiscard]] std::string brief_of(const StepComparison& comparison);

[[nodiscard]] std::vector<Finding> findings_of(const StepComparison& comparison);

}  // namespace distinit::cli
