#pragma once

#include <optional>
#include <string>

#include "cli/check/files.hpp"
#include "cli/check/layout.hpp"
#include "cli/check/supervisor.hpp"
#include "cli/report/report.hpp"

namespace distinit::cli {

/// A run that has ended.
struct Attempt {
  std::string name;
  Layout layout;
  RunFiles files;
  ChildEnd end{};
  bool simulated = false;
  bool wrote_output = false;
};

/// Gives each run of a check its verdict. The first is the reference, and the second its repeat.
class Judge {
 public:
  explicit Judge(std::optional<std::string> output_path) : output_path_(std::move(output_path)) {}

  [[nodiscard]] Run judge(const Attempt& attempt);

 private:
  void read_trace(const Attempt& attempt, Run& run) const;
  [[nodiscard]] std::string failure_of(const Attempt& attempt, const Run& run) const;
  [[nodiscard]] Verdict verdict_for_difference(const Attempt& attempt);

  std::optional<std::string> output_path_;
  std::optional<Attempt> reference_;
  /// Set if the reference recorded anything.
  std::optional<TraceHeader> reference_header_;
  bool repeats_ = true;
};

}  // namespace distinit::cli
