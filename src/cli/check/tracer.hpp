#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cli/check/files.hpp"
#include "launch/supervisor.hpp"
#include "launch/installation.hpp"
#include "report/report.hpp"

namespace distinit::cli {

/// What the tracer records in one run.
struct Recording {
  /// The run ends after so many optimizer steps.
  std::optional<std::int64_t> steps{};
  /// For a full trace, which fills new memory with `filling`.
  std::optional<Window> window{};
  int filling = 0;
};

/// The Python side of `check`, in src/tracer. The program carries it, so that the user's Python
/// needs nothing installed.
class Tracer {
 public:
  /// Writes it into `folder`. With `measures`, it tells how far runs are apart.
  Tracer(std::filesystem::path folder, Supervisor& supervisor, std::optional<double> tolerance,
         bool measures);

  /// What makes every Python process of a run load it.
  [[nodiscard]] detail::Environment variables(const RunFiles& files, const Recording& recording,
                                              const detail::Environment& environment) const;

  /// Sets the run's `steps` and `causes`, or its `failure`.
  void compare_steps(const RunFiles& expected, const RunFiles& found, int ranks, Run& run);

  /// From two full traces. Sets the run's origin and cause, or else the window to try next.
  void find_origin(const RunFiles& expected, const RunFiles& found, Run& run) const;

  /// Compares two files of PyTorch, NumPy or safetensors by their values.
  [[nodiscard]] TensorFileComparison compare_tensors(const std::filesystem::path& expected,
                                                     const std::filesystem::path& found) const;

 private:
  std::filesystem::path folder_;
  Supervisor& supervisor_;
  std::optional<double> tolerance_;
  bool measures_;
  /// The script's own, once a run has shown it.
  std::string python_ = installation().python;
};

}  // namespace distinit::cli
