#include "cli/check/runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "cli/check/judge.hpp"
#include "cli/check/output_path.hpp"
#include "cli/check/tracer.hpp"
#include "cli/output.hpp"
#include "launch/program.hpp"
#include "options/values.hpp"
#include "report/findings.hpp"
#include "runtime/portable.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// How many pairs of runs search for an origin. A race may not show in every pair, or may show
/// first at another step.
constexpr int origin_attempts = 3;

bool asks_for_portable(const detail::Environment& variables) {
  return detail::parse_switch(detail::variable(variables, "DISTINIT_PORTABLE").value_or("")) ==
         true;
}

/// The library's options for the ranks, as variables. A flag overrides a variable of this process.
detail::Environment variables_for_ranks(const Flags& flags,
                                        const detail::Environment& environment) {
  constexpr std::string_view name_characters = "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  // Ranks that fell back to the CPU would differ through no fault of the program.
  detail::Environment variables{{"DISTINIT_GPU_OVERFLOW", "share"}};
  for (const auto& [name, value] : environment) {
    if (name.starts_with("DISTINIT_") &&
        name.find_first_not_of(name_characters) == std::string::npos &&
        !detail::trimmed(value).empty()) {
      variables[name] = value;
    }
  }
  for (const auto& [name, value] : flags.entries()) {
    variables["DISTINIT_" + detail::upper_case(name)] = value;
  }
  // A program that does not use distinit gets portable mode only through these variables.
  if (asks_for_portable(variables)) {
    detail::Findings findings;
    variables.merge(detail::portable_variables(environment, findings));
    throw_or_warn(findings);
    variables.merge(detail::portable_variables({}, findings));
  }
  return variables;
}

void show_progress(const std::string& text) { std::fputs(text.c_str(), stderr); }

/// Whether the runs must record sketches: for a tolerance, or to explain a difference between
/// numbers of ranks.
bool measures_gaps(const CheckRequest& request) {
  const int ranks = request.layouts.front().ranks();
  return request.tolerance || std::ranges::any_of(request.layouts, [&](const Layout& layout) {
           return layout.ranks() != ranks;
         });
}

/// Carries out one check: it starts each run, has `Judge` compare it with the first run, and
/// collects the report. Its members own the check's temporary files, and restore the user's output
/// files however the check ends.
class Runner {
 public:
  explicit Runner(const CheckRequest& request)
      : request_(request),
        launcher_(request.launcher),
        workspace_(request.keep,
                   /*for_other_hosts=*/!launcher_.hosts.empty() || !launcher_.pattern.empty()),
        helpers_(workspace_.path()),
        variables_(variables_for_ranks(request.invocation.flags, environment_)),
        emulated_(emulated_cpus(request.cpus.value_or("native"), supervisor_,
                                helpers_.path() / "emulator.txt")) {
    // The emulated runs come last, so a script that cannot be emulated is refused here already.
    if (!emulated_.empty())
      interpreter_for_emulator(find_program(request.invocation.program.front(), environment_));
    for (const std::string& path : distinct_outputs(request.outputs, workspace_.path()))
      show_progress(outputs_.all.emplace_back(path, workspace_.path()).backup_notice());
    if (request.torch || !outputs_.all.empty())
      tracer_.emplace(helpers_.path(), supervisor_, request.tolerance);
    launcher_.on_hosts_script = helpers_.path() / "on-hosts";
  }

  Report run_all() {
    Judge judge(tracer_ ? &*tracer_ : nullptr, request_.tolerance);
    Report report{.command = "check",
                  .program = request_.invocation.program,
                  .kept_in = request_.keep.value_or("")};
    std::vector<std::pair<Layout, Cpu>> settings;
    settings.reserve(request_.layouts.size() + emulated_.size());
    for (const Layout& layout : request_.layouts) settings.emplace_back(layout, Cpu());
    for (const Cpu& cpu : emulated_) settings.emplace_back(request_.layouts.front(), cpu);
    for (const auto& [layout, cpu] : settings) {
      const std::size_t number = report.runs.size() + 1;
      const std::string on_cpu = cpu.emulator.empty() ? "" : " on " + cpu.name;
      const std::string name =
          fmt::format("layout {}{}", layout.text(), number == 2 ? " again" : on_cpu);
      if (number > 1 && report.runs.front().verdict != Verdict::identical) {
        report.runs.push_back({.name = name, .layout = layout.text(), .cpu = cpu.name});
        continue;
      }
      show_progress(fmt::format("[{}/{}] {} ... ", number, settings.size(), name));
      Attempt attempt = run(fmt::format("{}-layout-{:.40}", number, layout.text()), layout, cpu,
                            {.steps = request_.steps, .has_sketches = measures_gaps(request_)});
      attempt.name = name;
      Run& judged = report.runs.emplace_back(judge.judge(attempt));
      show_progress(fmt::format("{} ({:.1f} s)\n", result_of(report, judged), *judged.seconds));
      const bool is_first_of_kind =
          std::ranges::count(report.runs, judged.verdict, &Run::verdict) == 1;
      const bool depends_on_cpu = judged.verdict == Verdict::depends_on_cpu;
      if ((judged.verdict == Verdict::does_not_repeat || (depends_on_cpu && is_first_of_kind)) &&
          judged.steps && judged.steps->window)
        search_for_origin(attempt, judged);
      if (!depends_on_cpu) continue;
      judged.causes = {cause_in_cpu(asks_for_portable(variables_) ||
                                    (judged.trace && is_portable(judged.trace->header)))};
    }
    outputs_.restore();
    variables_.insert(environment_.begin(), environment_.end());
    add_notes(report, variables_);
    return report;
  }

 private:
  Attempt run(const std::string& folder, const Layout& layout, const Cpu& cpu,
              const Recording& recording) {
    Attempt attempt{.layout = layout,
                    .cpu = cpu,
                    .files = workspace_.prepare(folder, outputs_.all.size()),
                    .has_simulated_hosts = launcher_.simulates(layout)};
    detail::Environment variables = variables_;
    const std::vector<std::string>& program = request_.invocation.program;
    if (request_.torch) {
      variables.merge(tracer_->variables(attempt.files, recording, environment_));
    } else {
      variables["DISTINIT_TRACE"] = attempt.files.folder;
    }
    attempt.end = supervisor_.run(
        request_.torch
            ? launcher_.torch_command(layout, cpu.emulator, program, variables, environment_)
            : launcher_.command(layout, in_emulator(cpu.emulator, program, environment_), variables,
                                environment_),
        attempt.files.log(), request_.timeout.value_or(default_run_timeout));
    if (request_.torch) tracer_->collect(attempt, asks_for_portable(variables_));
    for (const OutputPath& output : outputs_.all) {
      const std::filesystem::path kept = attempt.files.output(attempt.outputs.size());
      attempt.outputs.push_back({.name = output.name(), .is_written = output.take(kept)});
    }
    return attempt;
  }

  /// Runs the script twice more, as far as the first step that differs, and records its operators.
  /// The first of the two runs is on the real CPU, and the second on the CPU of `differing`.
  void search_for_origin(const Attempt& differing, Run& judged) {
    StepComparison& steps = *judged.steps;
    for (int round = 1; round <= origin_attempts; ++round) {
      show_progress(fmt::format("tracing step {} ... ", steps.window->step));
      std::vector<RunFiles> traces;
      for (const int filling : {0, 1}) {
        const Attempt attempt =
            run(fmt::format("origin-{}{}", round, filling == 0 ? 'a' : 'b'), differing.layout,
                filling == 0 ? Cpu() : differing.cpu,
                {.steps = steps.window->step + 1, .window = steps.window, .filling = filling});
        std::string failure = failure_of_process(attempt);
        if (failure.empty()) failure = attempt.tracer_failure;
        if (!failure.empty()) {
          show_progress("failed\n");
          steps.origin_failure = "a fully traced run failed: " + failure;
          judged.log_tail = log_tail_of(attempt.files);
          return;
        }
        traces.push_back(attempt.files);
      }
      tracer_->find_origin(traces[0], traces[1], steps, differing.files.trace());
      if (steps.origin) judged.causes = {steps.origin->cause};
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
  /// The files that the check itself needs have a subfolder, so that they overwrite no user's file.
  const Workspace helpers_;
  OutputPaths outputs_;
  std::optional<Tracer> tracer_;
  const detail::Environment environment_ = detail::read_environment();
  detail::Environment variables_;
  const std::vector<Cpu> emulated_;
};

}  // namespace

Report run_check(const CheckRequest& request) { return Runner(request).run_all(); }

}  // namespace distinit::cli
