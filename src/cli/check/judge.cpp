#include "cli/check/judge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/error.hpp>

#include "cli/check/output_comparison.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// The script `on-hosts` exits with this status if it cannot simulate the hosts.
constexpr int host_setup_failed_status = 125;

bool has_recorded(const Run& run) { return run.trace && !run.trace->is_empty(); }

/// The traces of those of a run's jobs that recorded anything.
std::vector<std::filesystem::path> recorded_traces(const RunFiles& files) {
  std::vector<std::filesystem::path> traces = files.traces();
  std::erase_if(traces, [](const std::filesystem::path& trace) {
    return TraceReader::open(trace).summary().is_empty();
  });
  return traces;
}

std::string failure_of_trace(const TraceSummary& trace, const Layout& layout) {
  if (!trace.finished) {
    return "its trace has no end\nReturn from main, or call dist_finalize(), on every rank; and "
           "check that the disk is not full.";
  }
  // With a launcher of their own, users may get one host's ranks spread over several.
  const auto hosts = std::ranges::count(trace.header.layout, '+') + 1;
  if (trace.header.ranks == layout.ranks() && (layout.hosts() == 1 || hosts == layout.hosts())) {
    return {};
  }
  return fmt::format(
      "it ran on layout {}\nThe launcher must belong to the program's MPI (set MPIRUN or "
      "--launcher), and the hosts must be different machines.",
      trace.header.layout);
}

bool has_left_emulator(const Attempt& attempt, const Run& run) {
  if (attempt.cpu.emulator.empty() || !has_recorded(run)) return false;
  // The setting lists the value of every rank, as in "qemu-x86_64 or unset".
  return run.trace->header.setting("hardware.emulator").ends_with("unset");
}

}  // namespace

std::string failure_of_process(const Attempt& attempt) {
  if (attempt.end.timed_out) {
    return "it reached the time limit\nCheck fewer steps, or raise --timeout.";
  }
  if (attempt.has_simulated_hosts && attempt.end.status == host_setup_failed_status) {
    return "hosts cannot be simulated on this machine\nThat needs user namespaces (or root), "
           "iproute2 and util-linux. Real hosts go in --hostfile.";
  }
  return attempt.end.status == 0 ? "" : fmt::format("it exited with status {}", attempt.end.status);
}

Run Judge::judge(const Attempt& attempt) {
  Run run{.name = attempt.name,
          .verdict = Verdict::identical,
          .layout = attempt.layout.text(),
          .cpu = attempt.cpu.name,
          .seconds = attempt.end.took.count(),
          .failure = attempt.tracer_failure};
  if (run.failure.empty()) read_traces(attempt, run);
  if (run.trace && run.trace->divergence) {
    run.verdict = Verdict::ranks_disagree;
    run.failure.clear();
    return run;
  }
  if (std::string failure = failure_of(attempt, run); !failure.empty()) {
    run.verdict = Verdict::failed_to_run;
    run.failure = std::move(failure);
    run.log_tail = log_tail_of(attempt.files);
    return run;
  }

  read_outputs(attempt, run);
  if (!reference_) {
    reference_ = attempt;
    has_reference_recorded_ = has_recorded(run);
    return run;
  }
  const OutputComparison* const output = run.worst_output();
  const bool output_differs = output != nullptr && output->differs();
  const bool output_fails = output != nullptr && output->fails();
  if (!run.trace_fails() && output_fails && output->is_undecided()) {
    run.verdict = Verdict::failed_to_run;
    run.failure = fmt::format("{} could not be compared: {}", detail::in_quotes(output->path),
                              output->tensors->failure);
    return run;
  }
  if (!run.trace_fails() && !output_fails) {
    if (run.trace_differs() || output_differs) run.verdict = Verdict::within_tolerance;
    return run;
  }
  run.verdict = verdict_for_difference(attempt);
  if (run.verdict == Verdict::differs || run.verdict == Verdict::depends_on_cpu) return run;
  if (run.comparison || run.steps) {
    const auto expected = TraceReader::open(recorded_traces(reference_->files).at(run.job - 1));
    run.find_causes(expected.summary().header);
  }
  if (run.causes.empty() && !run.trace_fails()) {
    const bool is_repeat = run.verdict == Verdict::does_not_repeat;
    run.causes = {cause_of(is_repeat ? "output_on_same_layout" : "output_between_layouts")};
  }
  return run;
}

void Judge::read_outputs(const Attempt& attempt, Run& run) const {
  const RunFiles expected = reference_.value_or(attempt).files;
  for (std::size_t index = 0; index < attempt.outputs.size(); ++index) {
    std::ranges::move(compare_outputs(attempt.outputs[index].name, expected.output(index),
                                      attempt.files.output(index), *tracer_),
                      std::back_inserter(run.outputs));
  }
}

void Judge::read_traces(const Attempt& attempt, Run& run) const try {
  const auto traces = recorded_traces(attempt.files);
  const auto expected_traces = recorded_traces(reference_.value_or(attempt).files);
  run.jobs = traces.size();
  for (const std::filesystem::path& trace : traces) {
    TraceReader found = TraceReader::open(trace);
    if (reference_ && run.job < expected_traces.size()) {
      TraceReader expected = TraceReader::open(expected_traces[run.job]);
      run.compare(expected, found, tolerance_);
    }
    while (!found.at_end()) found.advance();
    run.trace = found.summary();
    ++run.job;
    if (run.trace->divergence || run.trace_differs()) return;
  }
  if (!traces.empty() && !expected_traces.empty() && traces.size() != expected_traces.size()) {
    run.failure =
        fmt::format("it started {}, but the first run started {}",
                    detail::counted(traces.size(), "audited job"), expected_traces.size());
  }
} catch (const Error& error) {
  run.failure = error.what();
}

std::string Judge::failure_of(const Attempt& attempt, const Run& run) const {
  if (std::string failure = failure_of_process(attempt); !failure.empty()) return failure;
  if (!run.failure.empty()) return run.failure;
  if (has_left_emulator(attempt, run)) {
    return "it left the emulator, and computed on the real CPU\nQEMU does not follow a program "
           "into another that it starts. Name the program itself, without a shell script or a "
           "wrapper such as env.";
  }
  const bool is_traced = run.trace && run.trace->header.is_from_tracer;
  for (const Attempt::Output& output : attempt.outputs) {
    if (output.is_written) continue;
    return fmt::format("it wrote nothing to {}{}", detail::in_quotes(output.name),
                       is_traced ? "\nA run that --steps ends never reaches its last lines." : "");
  }
  if (is_traced) return {};
  if (has_recorded(run)) {
    if (reference_ && !has_reference_recorded_)
      return "it recorded tensors, but the first run did not";
    // An earlier job may have been stopped on purpose, or have had a layout of its own.
    if (run.job < run.jobs) return {};
    return failure_of_trace(*run.trace, attempt.layout);
  }
  if (!attempt.outputs.empty() && !has_reference_recorded_) return {};
  return "it recorded nothing\nCall Audit::replicated or Audit::record, or name a file that it "
         "writes with --output. For a PyTorch script, add --torch.\nThe program must leave the "
         "`trace` option unset, and rank 0 must see the folder of --keep.";
}

Verdict Judge::verdict_for_difference(const Attempt& attempt) {
  if (!attempt.cpu.emulator.empty()) return repeats_ ? Verdict::depends_on_cpu : Verdict::differs;
  if (attempt.layout.ranks_by_host == reference_->layout.ranks_by_host) {
    repeats_ = false;
    return Verdict::does_not_repeat;
  }
  return repeats_ ? Verdict::depends_on_layout : Verdict::differs;
}

}  // namespace distinit::cli
