#pragma once

#include <string>
#include <vector>

namespace distinit::detail {

/// What went wrong on one rank during start-up. It travels as data, so nobody is left waiting. The
/// texts do not name the rank, so that equal ones can be merged.
struct Findings {
  std::vector<std::string> errors{};
  std::vector<std::string> warnings{};

  void add(const Findings& more) {
    errors.insert(errors.end(), more.errors.begin(), more.errors.end());
    warnings.insert(warnings.end(), more.warnings.begin(), more.warnings.end());
  }
};

}  // namespace distinit::detail
