#include "cli/check/runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "cli/check/judge.hpp"
#include "cli/check/output_file.hpp"
#include "cli/check/tracer.hpp"
#include "cli/report/findings.hpp"
#include "cli/report/notes.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// A race may not show in every pair of runs, or may show first at another step.
constexpr int origin_attempts = 3;

/// The library's options for the ranks: flags, else our own variables, else what suits a check.
detail::Environment variables_for_ranks(const Flags& flags,
                                        const detail::Environment& environment) {
  constexpr std::string_view in_names = "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  // Ranks that fell back to the CPU would differ through no fault of the program.
  detail::Environment variables{{"DISTINIT_GPU_OVERFLOW", "share"}};
  for (const auto& [name, value] : environment) {
    if (name.starts_with("DISTINIT_") && name.find_first_not_of(in_names) == std::string::npos &&
        !detail::trimmed(value).empty()) {
      variables[name] = value;
    }
  }
  for (const auto& [name, value] : flags.entries()) {
    variables["DISTINIT_" + detail::upper_case(name)] = value;
  }
  return variables;
}

Mpirun kind_of_mpirun(const std::string& mpirun, Supervisor& supervisor,
                      const Workspace& workspace) {
  const std::filesystem::path log = workspace.path() / "launcher.txt";
  supervisor.run({{mpirun, "--version"}, detail::read_environment()}, log, Seconds(60));
  const std::string version = end_of_file(log, 4096);
  const bool is_open_mpi =
      version.find("Open MPI") != std::string::npos || version.find("OpenRTE") != std::string::npos;
  return is_open_mpi ? Mpirun::open_mpi : Mpirun::hydra;
}

void show_progress(const std::string& text) { std::fputs(text.c_str(), stderr); }

bool measures_gaps(const CheckRequest& request) {
  const int ranks = request.layouts.front().ranks();
  return request.tolerance || std::ranges::any_of(request.layouts, [&](const Layout& layout) {
           return layout.ranks() != ranks;
         });
}

class Runner {
 public:
  explicit Runner(const CheckRequest& request)
      : request_(request),
        launcher_(request.launcher),
        workspace_(request.keep,
                   /*for_other_hosts=*/!launcher_.hosts.empty() || !launcher_.pattern.empty()),
        helpers_(workspace_.path()),
        variables_(variables_for_ranks(request.invocation.flags, environment_)) {
    if (request.output)
      show_progress(output_.emplace(*request.output, workspace_.path()).backup_notice());
    if (request.torch || request.output)
      tracer_.emplace(helpers_.path(), supervisor_, request.tolerance, measures_gaps(request));
    if (launcher_.pattern.empty()) {
      launcher_.kind = kind_of_mpirun(launcher_.mpirun, supervisor_, helpers_);
      launcher_.on_hosts_script = helpers_.path() / "on-hosts";
    }
  }

  Report run_all() {
    Judge judge(request_.output, tracer_ ? &*tracer_ : nullptr, request_.torch);
    Report report{.command = "check",
                  .program = request_.invocation.program,
                  .kept_in = request_.keep.value_or("")};
    for (const Layout& layout : request_.layouts) {
      const std::size_t number = report.runs.size() + 1;
      const std::string name =
          fmt::format("layout {}{}", layout.text(), number == 2 ? " again" : "");
      if (number > 1 && report.runs.front().verdict != Verdict::identical) {
        report.runs.push_back({.name = name, .layout = layout.text()});
        continue;
      }
      show_progress(fmt::format("[{}/{}] {} ... ", number, request_.layouts.size(), name));
      Attempt attempt = run(fmt::format("{}-layout-{:.40}", number, layout.text()), layout,
                            {.steps = request_.steps});
      attempt.name = name;
      Run& judged = report.runs.emplace_back(judge.judge(attempt));
      show_progress(fmt::format("{} ({:.1f} s)\n", result_of(report, judged), *judged.seconds));
      if (judged.verdict == Verdict::does_not_repeat && judged.steps && judged.steps->window)
        trace_origin(layout, judged);
    }
    if (output_) output_->restore();
    variables_.insert(environment_.begin(), environment_.end());
    add_notes(report, variables_);
    return report;
  }

 private:
  Attempt run(const std::string& folder, const Layout& layout, const Recording& recording) {
    Attempt attempt{.layout = layout,
                    .files = workspace_.prepare(folder),
                    .simulated = launcher_.simulates(layout)};
    if (attempt.simulated) write_on_hosts_script(launcher_.on_hosts_script);
    detail::Environment variables = variables_;
    const std::vector<std::string>& program = request_.invocation.program;
    if (request_.torch) {
      variables.merge(tracer_->variables(attempt.files, recording, environment_));
    } else {
      variables["DISTINIT_TRACE"] = attempt.files.folder;
    }
    attempt.end = supervisor_.run(
        request_.torch ? launcher_.torch_command(layout, program, variables, environment_)
                       : launcher_.command(layout, program, variables, environment_),
        attempt.files.log(), request_.timeout);
    attempt.wrote_output = output_ && output_->take(attempt.files.output());
    return attempt;
  }

  /// Runs twice more, as far as the first step that differs, and records its every operator.
  void trace_origin(const Layout& layout, Run& judged) {
    StepComparison& steps = *judged.steps;
    for (int round = 1; round <= origin_attempts; ++round) {
      show_progress(fmt::format("tracing step {} ... ", steps.window->step));
      std::vector<RunFiles> traces;
      for (const int filling : {0, 1}) {
        const Attempt attempt =
            run(fmt::format("origin-{}{}", round, filling == 0 ? 'a' : 'b'), layout,
                {.steps = steps.window->step + 1, .window = steps.window, .filling = filling});
        if (const std::string failure = failure_of_process(attempt); !failure.empty()) {
          show_progress("failed\n");
          steps.origin_failure = "a fully traced run failed: " + failure;
          judged.log_tail = log_tail_of(attempt.files);
          return;
        }
        traces.push_back(attempt.files);
      }
      tracer_->find_origin(traces[0], traces[1], judged);
      show_progress(steps.origin ? "found\n" : "not found\n");
      if (steps.origin || !steps.origin_failure.empty()) return;
    }
    steps.origin_failure = fmt::format(
        "the difference did not come back at one step in {} pairs of fully traced runs\nTracing "
        "slows a step, which can hide a race. Run the check again.",
        origin_attempts);
  }

  const CheckRequest& request_;
  Launcher launcher_;
  Supervisor supervisor_;
  const Workspace workspace_;
  /// Our own files get a folder of their own, where they overwrite none of the user's.
  const Workspace helpers_;
  std::optional<OutputFile> output_;
  std::optional<Tracer> tracer_;
  const detail::Environment environment_ = detail::read_environment();
  detail::Environment variables_;
};

}  // namespace

Report run_check(const CheckRequest& request) { return Runner(request).run_all(); }

}  // namespace distinit::cli
