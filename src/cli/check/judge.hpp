#pragma once

#include <optional>
#include <string>

#include "cli/check/cpus.hpp"
#include "cli/check/files.hpp"
#include "cli/check/layout.hpp"
#include "cli/check/supervisor.hpp"
#include "cli/check/tracer.hpp"
#include "cli/report/report.hpp"

namespace distinit::cli {

/// A run that has ended.
struct Attempt {
  std::string name{};
  Layout layout;
  Cpu cpu{};
  RunFiles files;
  ChildEnd end{};
  bool simulated = false;
  bool wrote_output = false;
};

/// Empty if the program ran to its end.
[[nodiscard]] std::string failure_of_process(const Attempt& attempt);

/// Gives each run of a check its verdict. The first is the reference, and the second its repeat.
class Judge {
 public:
  /// `tracer` is needed for an output file, and with `is_traced`, where it stands in for the audit.
  Judge(std::optional<std::string> output_path, Tracer* tracer, bool is_traced)
      : output_path_(std::move(output_path)), tracer_(tracer), is_traced_(is_traced) {}

  [[nodiscard]] Run judge(const Attempt& attempt);

 private:
  void read_trace(const Attempt& attempt, Run& run) const;
  void compare_output(const Attempt& attempt, Run& run) const;
  [[nodiscard]] std::string failure_of(const Attempt& attempt, const Run& run) const;
  [[nodiscard]] Verdict verdict_for_difference(const Attempt& attempt);

  std::optional<std::string> output_path_;
  Tracer* tracer_;
  bool is_traced_;
  std::optional<Attempt> reference_;
  /// Set if the reference recorded anything.
  std::optional<TraceHeader> reference_header_;
  bool repeats_ = true;
};

}  // namespace distinit::cli
