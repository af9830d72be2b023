#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/text.hpp"
#include "trace/cause_table.hpp"

namespace distinit::cli {

/// A line of the user's source code, with the lines around it.
struct SourceLine {
  std::string file;
  int line = 0;
  /// The number of the first line in `context`, which is empty if the file could not be read.
  int first_line = 0;
  std::vector<std::string> context{};

  /// The line itself, without its indentation.
  [[nodiscard]] std::string text() const {
    const auto index = static_cast<std::size_t>(line - first_line);
    return index < context.size() ? std::string(detail::trimmed(context[index])) : "";
  }
};

/// The operator and source line at which two runs of a PyTorch script diverge.
///
/// `check --torch` finds the origin in two extra runs that record every operator. It then appends
/// the origin to the trace of the run that differed, so that `diff` can report it later.
struct Origin {
  std::int64_t step = 0;
  int rank = 0;
  std::string operator_name{};
  Cause cause{};
  /// The user's line that called the operator. Missing if none of the user's code was running.
  std::optional<SourceLine> place{};
  /// The line that probably made the value which entered PyTorch at `place`.
  std::optional<SourceLine> source{};
  /// The line at which the value that was made at `place` entered PyTorch.
  std::optional<SourceLine> entry{};
  /// Identifies the pair of runs that this origin explains. See `StepComparison::first_digests`.
  std::array<std::uint64_t, 2> first_digests{};
};

}  // namespace distinit::cli
