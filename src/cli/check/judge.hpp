#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/check/cpus.hpp"
#include "cli/check/files.hpp"
#include "cli/check/layout.hpp"
#include "launch/supervisor.hpp"
#include "cli/check/tracer.hpp"
#include "report/report.hpp"

namespace distinit::cli {

/// A run that has ended.
struct Attempt {
  struct Output {
    /// As `--output` gave it.
    std::string name;
    bool is_written = false;
  };

  std::string name{};
  Layout layout;
  Cpu cpu{};
  RunFiles files;
  ChildEnd end{};
  bool simulated = false;
  std::vector<Output> outputs{};
};

/// Empty if the program ran to its end.
[[nodiscard]] std::string failure_of_process(const Attempt& attempt);

/// Gives each run of a check its verdict. The first is the reference, and the second its repeat.
class Judge {
 public:
  /// `tracer` is needed for an output file, and with `is_traced`, where it stands in for the audit.
  Judge(Tracer* tracer, bool is_traced) : tracer_(tracer), is_traced_(is_traced) {}

  [[nodiscard]] Run judge(const Attempt& attempt);

 private:
  void read_traces(const Attempt& attempt, Run& run) const;
  void read_outputs(const Attempt& attempt, Run& run) const;
  [[nodiscard]] std::string failure_of(const Attempt& attempt, const Run& run) const;
  [[nodiscard]] Verdict verdict_for_difference(const Attempt& attempt);

  Tracer* tracer_;
  bool is_traced_;
  std::optional<Attempt> reference_;
  bool has_reference_recorded_ = false;
  bool repeats_ = true;
};

}  // namespace distinit::cli
