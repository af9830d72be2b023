#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "report/report.hpp"

// The words that all forms of a report share. They hold users' text, so each form escapes them.

namespace distinit::cli {

struct Finding {
  /// Such as "First difference".
  std::string_view label;
  /// May have several lines.
  std::string text;
  /// If set, the text's last line quotes it. It points into the report.
  const SourceLine* source = nullptr;
};

/// The report in one sentence, which starts with the verdict.
[[nodiscard]] std::string headline_of(const Report& report);

/// Such as "identical", or "reference" for a first run that went well.
[[nodiscard]] std::string_view result_of(const Report& report, const Run& run);

/// Such as "20 steps, 360 records", or where the run first differs.
[[nodiscard]] std::string brief_of(const Run& run);

/// All that there is to say about one of the report's runs. Usually nothing if it passed.
[[nodiscard]] std::vector<Finding> findings_of(const Report& report, const Run& run);

}  // namespace distinit::cli
