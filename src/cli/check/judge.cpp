#include "cli/check/judge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/error.hpp>

#include "support/text.hpp"

namespace distinit::cli {
namespace {

constexpr int host_setup_failed_status = 125;

bool has_recorded(const Run& run) { return run.trace && !run.trace->is_empty(); }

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
  if (attempt.cpu.emulator.empty()) return false;
  if (has_recorded(run)) return !run.trace->header.settings.contains("hardware.emulator");
  return exists(attempt.files.steps() / "native");
}

/// Where only the output file differs, and the traces do not say why.
Cause cause_in_output(Verdict verdict) {
  if (verdict == Verdict::does_not_repeat) {
    return {"unseeded",
            "The program has no seed or takes one from the clock, or the file holds a time."};
  }
  return {"rank_dependent",
          "A sum, a draw or the thread count depends on the layout, or the file mentions it. "
          "Audit more of the program to find the step and the tensor."};
}

}  // namespace

std::string failure_of_process(const Attempt& attempt) {
  if (attempt.end.timed_out) {
    return "it reached the time limit\nCheck fewer steps, or raise --timeout.";
  }
  if (attempt.simulated && attempt.end.status == host_setup_failed_status) {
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
          .seconds = attempt.end.took.count()};
  run.has_earlier_job = exists(attempt.files.replaced_trace);
  if (!is_traced_) {
    read_trace(attempt, run);
  } else if (failure_of_process(attempt).empty()) {
    tracer_->compare_steps(reference_.value_or(attempt).files, attempt.files,
                           attempt.layout.ranks(), run);
  }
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

  if (output_path_) compare_output(attempt, run);
  if (!reference_) {
    reference_ = attempt;
    if (has_recorded(run)) reference_header_ = run.trace->header;
    return run;
  }
  const std::optional<Difference> first = run.comparison ? run.comparison->first : std::nullopt;
  const bool steps_differ = run.steps && run.steps->first;
  const bool steps_fail = steps_differ && !run.steps->is_tolerated;
  const bool output_differs = run.output && run.output->differs();
  const bool output_fails = output_differs && !run.output->is_tolerated();
  if (!first && !steps_fail && !output_fails) {
    if (steps_differ || output_differs) run.verdict = Verdict::within_tolerance;
    return run;
  }
  run.verdict = verdict_for_difference(attempt);
  if (run.verdict == Verdict::differs) run.causes.clear();
  if (run.verdict == Verdict::differs || run.verdict == Verdict::depends_on_cpu || steps_fail)
    return run;
  if (reference_header_) run.causes = likely_causes(*reference_header_, run.trace->header, first);
  if (run.causes.empty()) run.causes.push_back(cause_in_output(run.verdict));
  return run;
}

void Judge::compare_output(const Attempt& attempt, Run& run) const {
  const RunFiles expected = reference_.value_or(attempt).files;
  OutputComparison& output =
      run.output.emplace(compare_files(expected.output(), attempt.files.output()));
  output.path = *output_path_;
  if (output.first_differing_byte)
    output.tensors = tracer_->compare_tensors(output.path, expected, attempt.files);
}

void Judge::read_trace(const Attempt& attempt, Run& run) const try {
  if (!exists(attempt.files.trace())) return;
  TraceReader found = TraceReader::open(attempt.files.trace());
  if (reference_header_ && !found.summary().is_empty()) {
    TraceReader expected = TraceReader::open(reference_->files.trace());
    run.comparison = compare_traces(expected, found);
  }
  while (!found.at_end()) found.advance();
  run.trace = found.summary();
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
  if (output_path_ && !attempt.wrote_output) {
    return fmt::format("it wrote nothing to {}{}", detail::in_quotes(*output_path_),
                       is_traced_ ? "\nA run that --steps ends never reaches its last lines." : "");
  }
  if (is_traced_) return {};
  if (has_recorded(run)) {
    if (reference_ && !reference_header_) return "it recorded tensors, but the first run did not";
    return failure_of_trace(*run.trace, attempt.layout);
  }
  if (output_path_ && !reference_header_) return {};
  return "it recorded nothing\nCall Audit::replicated or Audit::record, or name a file that it "
         "writes with --output. For a PyTorch script, add --torch.\nThe program must leave the "
         "`trace` option unset, and rank 0 must "
         "see the folder of --keep.";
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
