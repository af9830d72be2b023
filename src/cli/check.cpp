#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>

#include "cli/check/judge.hpp"
#include "cli/check/launcher.hpp"
#include "cli/check/output_file.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/report/findings.hpp"
#include "cli/report/notes.hpp"
#include "cli/report/targets.hpp"
#include "options/settings.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

constexpr std::string_view default_layouts = "1,2,3";
constexpr Seconds default_run_timeout{1800};

std::vector<std::string> read_hostfile(const std::string& path) {
  constexpr std::size_t largest = std::size_t{16} << 20U;
  std::ifstream file(path, std::ios::binary);
  std::string text(largest + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.eof()) {
    detail::fail_input("cannot read the host file {}: {}", detail::in_quotes(path),
                       file ? "it is larger than 16 MiB" : detail::system_message(errno));
  }
  text.resize(static_cast<std::size_t>(file.gcount()));
  return parse_hostfile(text, path);
}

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

class CheckCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    std::vector<Argument> all{
        {"--layouts", &layouts_,
         fmt::format("Ranks to run on; 2+1 is two hosts. The first runs twice (default {})",
                     default_layouts),
         "LIST"},
        {"--hostfile", &hostfile_, "Use these hosts, rather than hosts simulated here", "FILE"},
        {"--launcher", &launcher_,
         "Such as 'srun -K -n {ranks}'; it may hold {nodes}, {slots} and {hosts} too", "COMMAND"},
        {"--output", &output_, "Also compare this file, which the program writes", "FILE"},
        {"--timeout", &timeout_,
         fmt::format("The time limit of each run; 0 is none (default {} s)",
                     default_run_timeout.count()),
         "TIME"},
        {"--keep", &keep_, "Keep the runs' traces and logs in this folder", "FOLDER"}};
    std::ranges::move(targets_.arguments(), std::back_inserter(all));
    return all;
  }

  int run(const Invocation& invocation) override {
    std::vector<Layout> layouts = parse_layouts(layouts_.value_or(std::string(default_layouts)));
    layouts.insert(layouts.begin(), Layout(layouts.front()));
    const Launcher launcher = chosen_launcher();
    for (const Layout& layout : layouts) launcher.check(layout);
    detail::Findings findings;
    static_cast<void>(
        detail::read_settings({.flags = invocation.flags}, detail::read_environment(), findings));
    throw_or_warn(findings);
    for (const auto& [name, value] : invocation.flags.entries()) {
      if (name == "trace" && !keep_) keep_ = value;
    }
    std::vector<std::filesystem::path> inputs;
    if (hostfile_) inputs.emplace_back(*hostfile_);
    if (output_) inputs.emplace_back(*output_);
    targets_.check(inputs);

    try {
      return targets_.deliver(run_all(layouts, launcher, invocation));
    } catch (const Interrupted& interruption) {
      // A shell stops its script only if we die of the signal ourselves.
      show_progress("interrupted\n");
      std::signal(interruption.signal, SIG_DFL);
      std::raise(interruption.signal);
      return exit_unusable;
    }
  }

 private:
  [[nodiscard]] Launcher chosen_launcher() const {
    Launcher launcher{.mpirun = default_mpirun(detail::read_environment())};
    if (hostfile_) launcher.hosts = read_hostfile(*hostfile_);
    if (launcher_) launcher.pattern = split_command(*launcher_);
    if (launcher_ && launcher.pattern.empty()) {
      detail::fail_input("--launcher is empty; give a command such as 'srun -K -n {{ranks}}'");
    }
    return launcher;
  }

  Report run_all(const std::vector<Layout>& layouts, Launcher launcher,
                 const Invocation& invocation) {
    Supervisor supervisor;
    const Workspace workspace(keep_, /*for_other_hosts=*/hostfile_ || launcher_);
    std::optional<OutputFile> output;
    if (output_) show_progress(output.emplace(*output_, workspace.path()).backup_notice());
    // Our own helper files get a folder of their own, where they overwrite none of the user's.
    std::optional<Workspace> helpers;
    if (!launcher_) {
      helpers.emplace(workspace.path());
      launcher.kind = kind_of_mpirun(launcher.mpirun, supervisor, *helpers);
      launcher.on_hosts_script = helpers->path() / "on-hosts";
    }

    const detail::Environment environment = detail::read_environment();
    detail::Environment variables = variables_for_ranks(invocation.flags, environment);
    Judge judge(output_);
    Report report{.command = "check", .program = invocation.program, .kept_in = keep_.value_or("")};
    for (const Layout& layout : layouts) {
      const std::size_t number = report.runs.size() + 1;
      const std::string name =
          fmt::format("layout {}{}", layout.text(), number == 2 ? " again" : "");
      if (number > 1 && report.runs.front().verdict != Verdict::identical) {
        report.runs.push_back({.name = name, .layout = layout.text()});
        continue;
      }
      show_progress(fmt::format("[{}/{}] {} ... ", number, layouts.size(), name));
      Attempt attempt{
          .name = name,
          .layout = layout,
          .files = workspace.prepare(fmt::format("{}-layout-{:.40}", number, layout.text())),
          .simulated = launcher.simulates(layout)};
      if (attempt.simulated) write_on_hosts_script(launcher.on_hosts_script);
      variables["DISTINIT_TRACE"] = attempt.files.folder;
      attempt.end =
          supervisor.run(launcher.command(layout, invocation.program, variables, environment),
                         attempt.files.log(), timeout_.value_or(default_run_timeout));
      attempt.wrote_output = output && output->take(attempt.files.output());
      const Run& judged = report.runs.emplace_back(judge.judge(attempt));
      show_progress(fmt::format("{} ({:.1f} s)\n", result_of(report, judged), *judged.seconds));
    }
    if (output) output->restore();
    variables.insert(environment.begin(), environment.end());
    add_notes(report, variables);
    return report;
  }

  std::optional<std::string> layouts_;
  std::optional<std::string> hostfile_;
  std::optional<std::string> launcher_;
  std::optional<std::string> output_;
  std::optional<Seconds> timeout_;
  std::optional<std::string> keep_;
  ReportTargets targets_;
};

}  // namespace

std::unique_ptr<Command> make_check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace distinit::cli
