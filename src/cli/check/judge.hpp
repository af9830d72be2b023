#pragma once

#include <optional>
#include <string>

#include "cli/check/attempt.hpp"
#include "cli/check/tracer.hpp"
#include "report/report.hpp"

namespace distinit::cli {

/// Gives each run of a check its verdict and its likely causes.
///
/// The first run that it sees becomes the reference. The trace and the output files of every later
/// run are compared with the reference's. The second run repeats the first layout; if it differs,
/// the differences of other layouts prove nothing, and get the plain verdict "differs".
class Judge {
 public:
  /// `tracer` compares files of tensors, and may be null if there is no `--output`.
  Judge(const Tracer* tracer, std::optional<double> tolerance)
      : tracer_(tracer), tolerance_(tolerance) {}

  [[nodiscard]] Run judge(const Attempt& attempt);

 private:
  void read_traces(const Attempt& attempt, Run& run) const;
  void read_outputs(const Attempt& attempt, Run& run) const;
  [[nodiscard]] std::string failure_of(const Attempt& attempt, const Run& run) const;
  [[nodiscard]] Verdict verdict_for_difference(const Attempt& attempt);

  const Tracer* tracer_;
  std::optional<double> tolerance_;
  std::optional<Attempt> reference_;
  bool has_reference_recorded_ = false;
  /// False once a repeat of the first layout has differed from the reference.
  bool repeats_ = true;
};

}  // namespace distinit::cli
