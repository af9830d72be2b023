#pragma once

#include <string>
#include <vector>

namespace distinit::detail {

/// The errors and warnings that one rank collects during start-up. They are sent to the other ranks
/// instead of being thrown, so that no rank is left waiting. The texts do not name the rank, so
/// that equal texts from several ranks can be merged.
struct Findings {
  std::vector<std::string> errors{};
  std::vector<std::string> warnings{};

  void add(const Findings& more) {
    errors.insert(errors.end(), more.errors.begin(), more.errors.end());
    warnings.insert(warnings.end(), more.warnings.begin(), more.warnings.end());
  }
};

}  // namespace distinit::detail
