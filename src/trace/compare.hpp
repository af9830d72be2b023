#pragma once

#include <cstdint>
#include <optional>

#include "trace/reader.hpp"
#include "trace/severity.hpp"
#include "trace/step_map.hpp"

// Compares the traces of two audited runs, record by record.

namespace distinit::cli {

/// The records of two runs at one position. One of them may be missing.
struct Difference {
  std::optional<Record> expected{};
  std::optional<Record> found{};
  Severity severity = Severity::unmatched;
  /// The missing record would have come after the last one of its run.
  bool past_the_end = false;
  /// The missing record's run starts at a later step.
  bool before_the_start = false;
  Position position{};

  [[nodiscard]] const Record& either() const { return found ? *found : *expected; }
};

/// How much of two traces differs.
struct Spread {
  std::uint64_t records = 0;
  std::uint64_t differing_records = 0;
  std::uint64_t steps = 0;
  std::uint64_t differing_steps = 0;
  Position last_difference{};
  bool last_step_differs = false;
  double largest_gap = 0;
  Position largest_gap_at{};
};

struct Comparison {
  std::optional<Difference> first{};
  Spread spread{};
  StepMap map{};
};

/// Pairs the records that have the same position. Reads both traces to their ends, in constant
/// memory.
[[nodiscard]] Comparison compare_traces(TraceReader& expected, TraceReader& found);

}  // namespace distinit::cli
