#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "report/report.hpp"

// The sentences that all forms of a report share. They contain users' text, such as tensor names,
// so each form must escape them.

namespace distinit::cli {

struct Finding {
  /// Such as "First difference".
  std::string_view label;
  /// May have several lines.
  std::string text;
  /// The source line that the last line of `text` quotes, if any. It points into the report.
  const SourceLine* source = nullptr;
};

/// The report in one sentence, which starts with the verdict.
[[nodiscard]] std::string headline_of(const Report& report);

/// Such as "identical", or "reference" for a first run that went well.
[[nodiscard]] std::string_view result_of(const Report& report, const Run& run);

/// Such as "20 steps, 360 records", or where the run first differs.
[[nodiscard]] std::string brief_of(const Run& run);

/// The details about one of the report's runs. A run that passed usually has none.
[[nodiscard]] std::vector<Finding> findings_of(const Report& report, const Run& run);

}  // namespace distinit::cli
