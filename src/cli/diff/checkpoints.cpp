#include "cli/diff/checkpoints.hpp"

#include "cli/check/files.hpp"
#include "cli/check/tracer.hpp"
#include "cli/output.hpp"
#include "report/exit_status.hpp"

namespace distinit::cli {
namespace {

CheckpointReport report_on_checkpoints(const std::string& first, const std::string& second,
                                       bool as_json) {
  // The supervisor holds back signals, so it must outlive the folder that has to be removed.
  Supervisor supervisor;
  const Workspace workspace(/*keep=*/std::nullopt, /*for_other_hosts=*/false);
  return Tracer(workspace.path(), supervisor, /*tolerance=*/std::nullopt)
      .compare_checkpoints(first, second, as_json);
}

}  // namespace

int diff_checkpoints(const std::string& first, const std::string& second, bool as_json) try {
  const CheckpointReport report = report_on_checkpoints(first, second, as_json);
  print_result(report.text);
  return report.is_identical ? exit_ok : exit_found_problem;
} catch (const Interrupted& interruption) {
  interruption.raise_again();
  return exit_unusable;
}

}  // namespace distinit::cli
