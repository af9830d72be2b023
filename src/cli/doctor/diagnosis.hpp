#pragma once

#include <string>
#include <vector>

#include "cli/doctor/survey.hpp"

namespace distinit::cli {

enum class Urgency {
  /// Something was tried, and works.
  ok,
  /// Worth knowing, but the job can run.
  note,
  problem,
};

/// One finding of `doctor`, with its remedy.
struct Diagnosis {
  /// A fixed name for scripts, such as "busy-gpu".
  std::string check;
  Urgency severity = Urgency::problem;
  /// Ascending. Empty if it is about the whole job.
  std::vector<int> ranks{};
  std::string message{};
  std::string remedy{};
};

/// Returns all problems and notes. Equal findings of several ranks are merged. It does no I/O.
[[nodiscard]] std::vector<Diagnosis> diagnose(const JobSurvey& job_survey);

}  // namespace distinit::cli
