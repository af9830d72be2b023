// `distinit check`: reads the flags, and leaves the runs to check/runner.cpp.

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "cli/check/runner.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/report_targets.hpp"
#include "launch/shell_words.hpp"
#include "options/settings.hpp"
#include "support/fail.hpp"

namespace distinit::cli {
namespace {

constexpr std::string_view default_layouts = "1,2,3";
constexpr Seconds default_run_timeout{1800};

class CheckCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    std::vector<Argument> all{
        {"--layouts", &layouts_,
         fmt::format("Ranks to run on; 2+1 is two hosts. The first runs twice (default {}, or 1 "
                     "with --torch)",
                     default_layouts),
         "LIST"},
        {"--cpus", &cpus_,
         "Run the first layout on CPUs that qemu-user emulates too, such as native,Haswell",
         "LIST"},
        {"--torch", &torch_, "Trace an unchanged PyTorch script, and name the line at fault"},
        {"--steps", &steps_, "With --torch, end each run after so many optimizer steps", "N"},
        {"--tolerance", &tolerance_,
         "With --torch or a file of tensors, pass rounding up to this relative gap", "X"},
        {"--hostfile", &hostfile_, "Use these hosts, rather than hosts simulated here", "FILE"},
        {"--launcher", &launcher_,
         "Such as 'srun -K -n {ranks}'; it may hold {nodes}, {slots} and {hosts} too", "COMMAND"},
        {"--output", &outputs_,
         "Also compare this file or folder, which the program writes; may be repeated", "PATH"},
        {"--timeout", &timeout_,
         fmt::format("The time limit of each run; 0 is none (default {} s)",
                     default_run_timeout.count()),
         "TIME"},
        {"--keep", &keep_, "Keep the runs' traces and logs in this folder", "FOLDER"}};
    std::ranges::move(targets_.arguments(), std::back_inserter(all));
    return all;
  }

  int run(const Invocation& invocation) override {
    CheckRequest request = request_for(invocation);
    detail::Findings findings;
    static_cast<void>(
        detail::read_settings({.flags = invocation.flags}, detail::read_environment(), findings));
    throw_or_warn(findings);
    for (const auto& [name, value] : invocation.flags.entries()) {
      if (name == "trace" && !keep_) request.keep = value;
    }
    std::vector<std::filesystem::path> inputs;
    if (hostfile_) inputs.emplace_back(*hostfile_);
    inputs.insert(inputs.end(), outputs_.begin(), outputs_.end());
    targets_.check(inputs);

    try {
      return targets_.deliver(run_check(request));
    } catch (const Interrupted& interruption) {
      std::fputs("interrupted\n", stderr);
      interruption.raise_again();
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
    if (!launcher_) launcher.kind = kind_of_mpirun(launcher.mpirun);
    return launcher;
  }

  [[nodiscard]] CheckRequest request_for(const Invocation& invocation) const {
    CheckRequest request{
        .invocation = invocation,
        .layouts = parse_layouts(layouts_.value_or(torch_ ? "1" : std::string(default_layouts))),
        .cpus = cpus_.value_or("native"),
        .launcher = chosen_launcher(),
        .outputs = outputs_,
        .keep = keep_,
        .timeout = timeout_.value_or(default_run_timeout),
        .torch = torch_,
        .tolerance = tolerance_,
        .steps = steps_};
    request.layouts.insert(request.layouts.begin(), Layout(request.layouts.front()));
    for (const Layout& layout : request.layouts) request.launcher.check(layout);
    if (tolerance_ && !torch_ && outputs_.empty())
      detail::fail_input("--tolerance needs --torch, or a file of tensors in --output");
    if (steps_ && !torch_) detail::fail_input("--steps needs --torch, which counts the steps");
    if (steps_ && *steps_ < 1) detail::fail_input("--steps cannot be {}; give 1 or more", *steps_);
    return request;
  }

  bool torch_ = false;
  std::optional<std::int64_t> steps_;
  std::optional<double> tolerance_;
  std::optional<std::string> layouts_;
  std::optional<std::string> cpus_;
  std::optional<std::string> hostfile_;
  std::optional<std::string> launcher_;
  std::vector<std::string> outputs_;
  std::optional<Seconds> timeout_;
  std::optional<std::string> keep_;
  ReportTargets targets_;
};

}  // namespace

std::unique_ptr<Command> make_check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace distinit::cli
