#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What `check --torch` learns of a script that makes no audit.

namespace distinit::cli {

/// A line of the user's source.
struct SourceLine {
  std::string file;
  int line = 0;
  /// The lines around it, from `first_line` on. Empty if the file cannot be read.
  int first_line = 0;
  std::vector<std::string> context{};

  /// Such as "train.py:41".
  [[nodiscard]] std::string name() const;
  /// Without its indentation.
  [[nodiscard]] std::string text() const;
};

/// Where a difference between two runs was made.
struct Origin {
  std::int64_t step = 0;
  int rank = 0;
  std::string kind{};
  std::string operator_name{};
  /// Missing if no code of the user's was running.
  std::optional<SourceLine> place{};
  /// Where a value that entered at `place` probably came from.
  std::optional<SourceLine> source{};
  /// Where a value that was made at `place` entered PyTorch.
  std::optional<SourceLine> entry{};
};

struct StepPlace {
  std::int64_t step = 0;
  std::optional<int> rank{};
  std::string tensor{};
};

/// How far two runs are apart, relative to the size of all gradients or all weights.
struct StepGap {
  std::int64_t step = 0;
  double gradients = 0;
  double weights = 0;
};

/// The step that a full trace must cover, and the batch if that is what differs.
struct Window {
  std::int64_t step = 0;
  std::optional<std::int64_t> batch{};
};

/// One run's optimizer steps, beside the first run's.
struct StepComparison {
  std::uint64_t steps = 0;
  std::uint64_t records = 0;
  std::optional<StepPlace> first{};
  /// Missing if there is no step to trace, as when one run is merely shorter.
  std::optional<Window> window{};
  /// Measured under `--tolerance`, and between layouts.
  std::vector<StepGap> gaps{};
  bool is_tolerated = false;
  /// The first step past the tolerance.
  std::optional<StepPlace> breach{};
  std::optional<Origin> origin{};
  /// Why there is no origin, if one was looked for.
  std::string origin_failure{};

  /// Of the gradients, which the tolerance bounds.
  [[nodiscard]] double largest_gap() const;
};

/// An output file's tensors and other values, beside the first run's.
struct TensorFileComparison {
  /// Why it was compared byte by byte instead.
  std::string failure{};
  /// After that failure, the bytes must not decide the verdict.
  bool is_undecided = false;
  std::uint64_t tensors = 0;
  std::uint64_t differing = 0;
  /// The first value that differs, and how.
  std::string name{};
  std::string text{};
  double gap = 0;
  bool is_tolerated = false;
};

}  // namespace distinit::cli
