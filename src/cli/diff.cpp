#include <array>

#include "cli/commands.hpp"
#include "report/notes.hpp"
#include "cli/report_targets.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

Run run_of_trace(const std::string& path, const TraceReader& trace) {
  const TraceSummary& summary = trace.summary();
  return {.name = path,
          .verdict = summary.divergence ? Verdict::ranks_disagree : Verdict::identical,
          .layout = summary.header.layout,
          .trace = summary};
}

TraceReader open_filled_trace(const std::string& path) {
  TraceReader trace = TraceReader::open(path);
  if (trace.summary().is_empty()) {
    detail::fail_input(
        "nothing to compare: the trace {} is empty. Its run must call Audit::replicated or record",
        detail::in_quotes(path));
  }
  return trace;
}

void skip_to(std::int64_t step, TraceReader& trace, const std::string& path) {
  trace.skip_to(step);
  if (trace.at_end()) {
    detail::fail_input("nothing to compare: the trace {} ends at step {}; lower --from-step",
                       detail::in_quotes(path), trace.summary().last_step);
  }
}

Report diff_traces(const std::string& first_path, const std::string& second_path,
                   std::optional<std::int64_t> from_step) {
  TraceReader expected = open_filled_trace(first_path);
  TraceReader found = open_filled_trace(second_path);
  expected.count_steps_like(found);
  found.count_steps_like(expected);
  if (from_step) {
    skip_to(*from_step, expected, first_path);
    skip_to(*from_step, found, second_path);
  }
  Comparison comparison = compare_traces(expected, found);
  Run reference = run_of_trace(first_path, expected);
  Run run = run_of_trace(second_path, found);

  if (!expected.summary().divergence && !found.summary().divergence) {
    if (comparison.first) {
      run.verdict = Verdict::differs;
      run.causes =
          likely_causes(expected.summary().header, found.summary().header, comparison.first);
    } else if (expected.summary().finished != found.summary().finished) {
      (found.summary().finished ? reference : run).verdict = Verdict::differs;
    } else if (!found.summary().finished) {
      reference.verdict = run.verdict = Verdict::incomplete;
    }
  }
  run.comparison = std::move(comparison);
  Report report{.command = "diff",
                .program = {first_path, second_path},
                .runs = {std::move(reference), std::move(run)}};
  add_notes(report);
  return report;
}

class DiffCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    std::vector<Argument> all = targets_.arguments();
    all.push_back({"--from-step", &from_step_,
                   "Leave out earlier steps; 5 for a run that resumed after 4", "STEP"});
    all.push_back({"A", &first_, "The reference: a trace, or the folder that holds it", "PATH"});
    all.push_back({"B", &second_, "The trace to compare with it", "PATH"});
    return all;
  }

  int run(const Invocation& /*invocation*/) override {
    targets_.check(std::array{TraceReader::file_at(*first_), TraceReader::file_at(*second_)});
    return targets_.deliver(diff_traces(*first_, *second_, from_step_));
  }

 private:
  std::optional<std::string> first_;
  std::optional<std::string> second_;
  std::optional<std::int64_t> from_step_;
  ReportTargets targets_;
};

}  // namespace

std::unique_ptr<Command> make_diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace distinit::cli
