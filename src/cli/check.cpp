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

class CheckCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    std::vector<Argument> all{
        {"--layouts", &layouts_,
         fmt::format("The numbers of ranks to compare; 2+1 means two hosts. The first runs twice "
                     "(default {}, or 1 "
                     "with --torch)",
                     default_layouts),
         "LIST"},
        {"--cpus", &request_.cpus,
         "Run the first layout on CPUs that qemu-user emulates too, such as native,Haswell",
         "LIST"},
        {"--torch", &request_.torch,
         "Trace an unchanged PyTorch script, and name the line that causes a difference"},
        {"--steps", &request_.steps, "With --torch, end each run after N optimizer steps", "N"},
        {"--tolerance", &request_.tolerance,
         "With --torch or a file of tensors, accept relative differences up to X", "X"},
        {"--hostfile", &hostfile_, "Use these hosts, rather than hosts simulated here", "FILE"},
        {"--launcher", &launcher_,
         "The command that starts a run, such as 'srun -K -n {ranks}'; it may hold {nodes}, "
         "{slots} and {hosts} too",
         "COMMAND"},
        {"--output", &request_.outputs,
         "Also compare this file or folder, which the program writes; may be repeated", "PATH"},
        {"--timeout", &request_.timeout,
         fmt::format("The time limit of each run; 0 is none (default {} s)",
                     default_run_timeout.count()),
         "TIME"},
        {"--keep", &request_.keep, "Keep the runs' traces and logs in this folder", "FOLDER"}};
    std::ranges::move(targets_.arguments(), std::back_inserter(all));
    return all;
  }

  int run(const Invocation& invocation) override {
    complete_request(invocation);
    detail::Findings findings;
    static_cast<void>(
        detail::read_settings({.flags = invocation.flags}, detail::read_environment(), findings));
    throw_or_warn(findings);
    const bool keeps = request_.keep.has_value();
    for (const auto& [name, value] : invocation.flags.entries()) {
      if (name == "trace" && !keeps) request_.keep = value;
    }
    std::vector<std::filesystem::path> inputs(request_.outputs.begin(), request_.outputs.end());
    if (hostfile_) inputs.emplace_back(*hostfile_);
    targets_.check(inputs);

    try {
      return targets_.deliver(run_check(request_));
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

  /// Adds what the parser does not store in the request by itself, and checks the whole request.
  void complete_request(const Invocation& invocation) {
    request_.invocation = invocation;
    std::vector<Layout>& layouts = request_.layouts;
    layouts = parse_layouts(layouts_.value_or(request_.torch ? "1" : std::string(default_layouts)));
    layouts.insert(layouts.begin(), Layout(layouts.front()));
    request_.launcher = chosen_launcher();
    for (const Layout& layout : layouts) request_.launcher.check(layout);
    if (request_.tolerance && !request_.torch && request_.outputs.empty())
      detail::fail_input("--tolerance needs --torch, or a file of tensors in --output");
    if (!request_.steps) return;
    if (!request_.torch) detail::fail_input("--steps needs --torch, which counts the steps");
    if (*request_.steps < 1)
      detail::fail_input("--steps cannot be {}; give 1 or more", *request_.steps);
  }

  CheckRequest request_;
  std::optional<std::string> layouts_;
  std::optional<std::string> hostfile_;
  std::optional<std::string> launcher_;
  ReportTargets targets_;
};

}  // namespace

std::unique_ptr<Command> make_check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace distinit::cli
