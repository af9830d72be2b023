#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "trace/reader.hpp"

namespace distinit::cli {

struct StepPlace {
  std::int64_t step = 0;
  std::optional<int> rank{};
  std::string tensor{};
};

/// The distance between two runs at one step, relative to the size of all gradients or weights.
struct StepGap {
  std::int64_t step = 0;
  double gradients = 0;
  double weights = 0;
};

/// Where the search for an origin must record operators: in one step, and in the loading of one
/// batch if a batch is what differs.
struct Window {
  std::int64_t step = 0;
  std::optional<std::int64_t> batch{};

  friend bool operator==(const Window&, const Window&) = default;
};

/// The result of comparing two traces from `check --torch`.
///
/// Such a trace has each rank's own tensors, in an order that the script does not control. So they
/// are matched by name within a step, and not by position as an audit's records are. If the runs
/// have different numbers of ranks, batches are left out, since each layout divides them
/// differently.
struct StepComparison {
  /// The first tensor that differs. If there is none, the other members are empty too.
  std::optional<StepPlace> first{};
  /// The digests of that tensor in the two runs, the lower one first.
  std::array<std::uint64_t, 2> first_digests{};
  /// Missing if there is no step to search, as when one run is merely shorter.
  std::optional<Window> window{};
  /// One for each step, if both traces have sketches.
  std::vector<StepGap> gaps{};
  bool is_tolerated = false;
  /// The first step that exceeds the tolerance.
  std::optional<StepPlace> breach{};
  std::optional<Cause> cause{};
  std::optional<Origin> origin{};
  /// Why the search for an origin failed.
  std::string origin_failure{};
};

[[nodiscard]] double largest_gradient_gap(const std::vector<StepGap>& gaps);

/// Reads both traces to their ends, and holds one step in memory at a time.
[[nodiscard]] StepComparison compare_steps(TraceReader& expected, TraceReader& found,
                                           std::optional<double> tolerance);

}  // namespace distinit::cli
