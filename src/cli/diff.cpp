// `distinit diff`: compares two saved traces, and reports as `check` does. It leaves two
// checkpoints to diff/checkpoints.cpp.

#include <algorithm>
#include <array>
#include <type_traits>
#include <variant>

#include "cli/commands.hpp"
#include "cli/diff/checkpoints.hpp"
#include "cli/diff/input_kind.hpp"
#include "cli/report_targets.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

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

void require_comparable(const TraceHeader& one, const TraceHeader& other, bool has_tolerance) {
  if (one.is_from_tracer != other.is_from_tracer) {
    detail::fail_input(
        "one trace is from an audit and the other from check --torch; give two of the same kind");
  }
  if (has_tolerance && !(one.has_sketches && other.has_sketches)) {
    detail::fail_input(
        "--tolerance needs two traces from check --torch --tolerance, which records the sums that "
        "a gap is measured from");
  }
}

Report diff_traces(const std::string& first_path, const std::string& second_path,
                   std::optional<std::int64_t> from_step, std::optional<double> tolerance) {
  TraceReader expected = open_filled_trace(first_path);
  TraceReader found = open_filled_trace(second_path);
  require_comparable(expected.summary().header, found.summary().header, tolerance.has_value());
  expected.count_steps_like(found);
  found.count_steps_like(expected);
  if (from_step) {
    skip_to(*from_step, expected, first_path);
    skip_to(*from_step, found, second_path);
  }
  Run run{.name = second_path, .layout = found.summary().header.layout};
  run.compare(expected, found, tolerance);
  Run reference{
      .name = first_path, .layout = expected.summary().header.layout, .trace = expected.summary()};
  // A trace of check --torch may end with batches that were loaded after its last step.
  if (from_step && reference.trace->compared_steps() + run.trace->compared_steps() == 0) {
    detail::fail_input("nothing to compare: neither run took step {}; lower --from-step",
                       *from_step);
  }
  for (Run* side : {&reference, &run})
    side->verdict = side->trace->divergence ? Verdict::ranks_disagree : Verdict::identical;

  if (!reference.trace->divergence && !run.trace->divergence) {
    if (run.trace_fails()) {
      run.verdict = Verdict::differs;
      run.find_causes(reference.trace->header);
    } else if (reference.trace->finished != run.trace->finished) {
      (run.trace->finished ? reference : run).verdict = Verdict::differs;
    } else if (!run.trace->finished) {
      reference.verdict = run.verdict = Verdict::incomplete;
    } else if (run.trace_differs()) {
      run.verdict = Verdict::within_tolerance;
    }
  }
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
    all.push_back(
        {"--from-step", &from_step_,
         "For traces, leave out earlier steps; give 5 for a run that resumed after step 4",
         "STEP"});
    all.push_back({"--tolerance", &tolerance_,
                   "For traces of check --torch, accept relative differences up to X", "X"});
    all.push_back({"A", &first_,
                   "The reference: a trace or its folder, or a checkpoint's file or folder",
                   "PATH"});
    all.push_back({"B", &second_, "The trace or checkpoint to compare with it", "PATH"});
    return all;
  }

  int run(const Invocation& /*invocation*/) override {
    if (are_checkpoints(*first_, *second_)) {
      refuse_flags_for_traces();
      return diff_checkpoints(*first_, *second_, is_given("--json"));
    }
    targets_.check(std::array{TraceReader::file_at(*first_), TraceReader::file_at(*second_)});
    return targets_.deliver(diff_traces(*first_, *second_, from_step_, tolerance_));
  }

 private:
  [[nodiscard]] bool is_given(std::string_view flag) {
    const std::vector<Argument> all = arguments();
    const auto has_value = [](const auto* target) {
      return *target != std::decay_t<decltype(*target)>{};
    };
    return std::visit(has_value, std::ranges::find(all, flag, &Argument::name)->target);
  }

  void refuse_flags_for_traces() {
    if (from_step_) {
      detail::fail_input(
          "--from-step is only for traces, since a checkpoint holds one step; leave it out");
    }
    if (tolerance_) {
      detail::fail_input(
          "--tolerance is only for traces, since checkpoints are compared bit for bit; leave it "
          "out");
    }
    for (const std::string_view flag : {"--junit", "--html"}) {
      if (is_given(flag))
        detail::fail_input("{} is only for traces; for checkpoints, use --json", flag);
    }
  }

  std::optional<std::string> first_;
  std::optional<std::string> second_;
  std::optional<std::int64_t> from_step_;
  std::optional<double> tolerance_;
  ReportTargets targets_;
};

}  // namespace

std::unique_ptr<Command> make_diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace distinit::cli
