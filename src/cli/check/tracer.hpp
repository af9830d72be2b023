#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cli/check/attempt.hpp"
#include "launch/installation.hpp"
#include "report/report.hpp"

namespace distinit::cli {

/// What the tracer records in one run.
struct Recording {
  /// The run ends after this many optimizer steps.
  std::optional<std::int64_t> steps{};
  /// Whether to record sketches, from which gaps are measured.
  bool has_sketches = false;
  /// If set, operators are recorded too, and uninitialized tensors are filled with `filling`. That
  /// is 0 in one run and 1 in the other, so that reading such a tensor shows as a difference.
  std::optional<Window> window{};
  int filling = 0;
};

/// What `diff` prints about two checkpoints.
struct CheckpointReport {
  std::string text;
  bool is_identical = false;
};

/// The interface to the Python side of `check` and `diff`, whose source is in src/python/tracer.
///
/// That source is embedded in the command and written to a folder, so the user's Python needs
/// nothing installed. It has two uses. Through PYTHONPATH, it is loaded into the user's script and
/// records a trace. As a program of its own, it finds origins, and compares files of tensors
/// and checkpoints.
class Tracer {
 public:
  /// Writes the Python source into `folder`.
  Tracer(std::filesystem::path folder, Supervisor& supervisor, std::optional<double> tolerance);

  /// The variables that make every Python process of a run record.
  [[nodiscard]] detail::Environment variables(const RunFiles& files, const Recording& recording,
                                              const detail::Environment& environment) const;

  /// Turns what a run recorded into its trace. If that fails, sets the attempt's `tracer_failure`.
  void collect(Attempt& attempt, bool is_portable);

  /// Searches two runs that recorded the operators in `steps.window`. If it finds the origin, it
  /// stores that in `steps` and appends it to the file `trace`. Otherwise it may move the window.
  void find_origin(const RunFiles& expected, const RunFiles& found, StepComparison& steps,
                   const std::filesystem::path& trace) const;

  /// Compares two files of PyTorch, NumPy or safetensors by their values.
  [[nodiscard]] TensorFileComparison compare_tensors(const std::filesystem::path& expected,
                                                     const std::filesystem::path& found) const;

  /// Compares two checkpoints. Throws if one is missing or damaged, or if Python cannot run.
  [[nodiscard]] CheckpointReport compare_checkpoints(const std::string& first,
                                                     const std::string& second, bool as_json) const;

 private:
  std::filesystem::path folder_;
  Supervisor& supervisor_;
  std::optional<double> tolerance_;
  /// The interpreter to ask. After the first traced run, it is the one that ran the script.
  std::string python_ = installation().python;
};

}  // namespace distinit::cli
