// `distinit exec`: does the start-up on each rank, and then replaces itself with the user's
// program. The program receives its GPUs, threads and seeds through environment variables.

#include <fmt/format.h>

#include <cstdlib>
#include <distinit/collectives.hpp>
#include <functional>

#include "cli/commands.hpp"
#include "cli/exec/exports.hpp"
#include "cli/exec/local_plan.hpp"
#include "cli/exec/process_state.hpp"
#include "cli/exec/rendezvous.hpp"
#include "cli/output.hpp"
#include "facts/launcher.hpp"
#include "facts/processor.hpp"
#include "facts/topology.hpp"
#include "launch/program.hpp"
#include "plan/cores.hpp"
#include "runtime/affinity.hpp"
#include "runtime/startup.hpp"
#include "support/fail.hpp"
#include "support/immortal.hpp"
#include "support/log.hpp"

namespace distinit::cli {
namespace {

using detail::Environment;

/// Collective. Runs the whole start-up, and ends MPI again.
Environment start_and_end_mpi(const Invocation& invocation, const Environment& inherited,
                              bool for_torch) {
  if (detail::detect_launcher(inherited).name.empty()) {
    // Otherwise Open MPI starts a daemon, which the program would find among its children.
    detail::write_variable("OMPI_MCA_ess_singleton_isolated", "1");
  }
  const Context& dist = detail::start_once(
      {.sources = {.flags = invocation.flags}, .target = detail::Target::other_program});
  on_every_rank(dist, [&] { require_program(invocation.program.front(), inherited); });

  const detail::Job& job = dist.job();
  detail::Findings findings;
  Environment variables = for_torch ? torch_exports(dist, inherited) : Environment{};
  variables.merge(exports_for(job.facts, job.plan, inherited, findings));
  variables[detail::exec_note_variable] = exec_note(job.facts.launcher, /*gpus=*/std::nullopt);
  throw_or_warn(findings);
  dist_finalize();

  // Some MPIs bind a rank inside MPI_Init, but its thread count was planned for these CPUs.
  if (detail::allowed_cpus() != job.plan.cpus) bind_all_threads(job.plan.cpus, findings);
  return variables;
}

/// Does not call MPI_Init, since a rank can call it only once and the program will.
Environment prepare_without_mpi(const Invocation& invocation, const Environment& inherited) {
  detail::Findings findings;
  detail::RankFacts facts = collect_facts({.flags = invocation.flags}, inherited, findings);
  facts.rank = facts.launcher.rank.value_or(0);
  facts.job_size = facts.launcher.size.value_or(1);
  detail::set_own_name(fmt::format("rank {} ({})", facts.rank, facts.host));
  detail::set_log_level(*options_of(facts.settings).log_level);
  require_program(invocation.program.front(), inherited);
  if (!facts.launcher.starts_mpi) {
    if (auto conflict = launcher_conflict(facts.launcher, /*mpi_size=*/1, /*mpi_name=*/""))
      detail::fail_input("{}", *conflict);
  }

  if (binds_cores(facts)) facts.topology = detail::read_topology(inherited);
  const detail::RankPlan plan =
      plan_without_mpi(facts, inherited, launcher_cpu_count(facts, inherited));
  findings.add(plan.findings);
  check_kept_variables(plan, options_of(facts.settings), inherited, detail::Target::other_program,
                       findings);
  if (findings.errors.empty() && binds_cores(facts)) bind_all_threads(plan.cpus, findings);

  Environment variables = option_exports(facts.settings);
  variables.merge(exports_for(facts, plan, inherited, findings));
  variables[detail::exec_note_variable] =
      exec_note(facts.launcher, static_cast<int>(plan.gpu.devices.size()));
  throw_or_warn(findings);
  return variables;
}

/// A program's own MPI_Init would start a job of one there, and its LOCAL_RANK would not match the
/// list of GPUs that we set.
void refuse_torch_launcher(const detail::LauncherFacts& launcher) {
  if (!is_torch_launcher(launcher) || launcher.size <= 1) return;
  detail::fail_input(
      "distinit exec cannot run under {}; leave it out if the program starts distinit itself, or "
      "use mpirun",
      launcher.name);
}

std::function<void()>& exec_at_exit() {
  return detail::immortal<std::function<void()>, ProcessState>();
}

void run_exec_at_exit() {
  try {
    if (exec_at_exit()) exec_at_exit()();
  } catch (const std::exception& error) {
    std::_Exit(report_failure(error));
  }
}

class ExecCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"--torch", &torch_, "Replace torchrun: set RANK, MASTER_ADDR and the rest"},
            {"--mpi-program", &mpi_program_,
             "For a program that starts MPI itself; the ranks then plan without MPI"}};
  }

  int run(const Invocation& invocation) override {
    if (torch_ && mpi_program_) {
      detail::fail_input("--torch needs MPI to find rank 0, so it cannot go with --mpi-program");
    }
    const ProcessState initial_state;
    const Environment& inherited = initial_state.environment();
    refuse_torch_launcher(detail::detect_launcher(inherited));
    if (mpi_program_)
      initial_state.exec(invocation.program, prepare_without_mpi(invocation, inherited));

    // MPICH disconnects from its launcher only in an exit handler, and without that the launcher
    // kills the job when the first rank ends. Our handler is registered before MPI's, so it runs
    // after it.
    std::atexit(run_exec_at_exit);
    const Environment variables = start_and_end_mpi(invocation, inherited, torch_);
    exec_at_exit() = [=] { initial_state.exec(invocation.program, variables); };
    return exit_ok;
  }

 private:
  bool torch_ = false;
  bool mpi_program_ = false;
};

}  // namespace

std::unique_ptr<Command> make_exec_command() { return std::make_unique<ExecCommand>(); }

}  // namespace distinit::cli
