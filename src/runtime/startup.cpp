// The stages of start-up, which `start_job` runs in order. Each rank collects facts about its host
// and starts MPI. The ranks then exchange their facts, get a plan, apply it, and agree on the
// outcome. Errors are collected as `Findings` until all ranks can throw them together.

#include "runtime/startup.hpp"

#include <fmt/format.h>

#include "facts/gpus.hpp"
#include "facts/launcher.hpp"
#include "facts/processor.hpp"
#include "facts/thread_runtimes.hpp"
#include "runtime/affinity.hpp"
#include "runtime/agreement.hpp"
#include "runtime/devices.hpp"
#include "runtime/exchange.hpp"
#include "runtime/init_timeout.hpp"
#include "runtime/portable.hpp"
#include "runtime/teardown.hpp"
#include "runtime/torch_launch.hpp"
#include "support/entropy.hpp"
#include "support/fail.hpp"
#include "support/job_events.hpp"
#include "support/log.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {
namespace {

void connect(const StartRequest& request, Job& job, InitTimeout& init_timeout) {
  if (job.connection) {
    if (job.connection->parent() == request.comm.value_or(MPI_COMM_WORLD)) return;
    fail_input(
        "dist_init() failed earlier on another communicator, and can only be tried again on that "
        "one");
  }
  if (request.comm &&
      (*request.comm == MPI_COMM_NULL || (*request.comm != MPI_COMM_WORLD && !is_mpi_running()))) {
    fail_input("dist_init() was given no valid communicator; call MPI_Init and make one first");
  }
  const Clock::time_point start = Clock::now();
  const bool connects_mpi = is_torch_launcher(job.facts.launcher) && !has_mpi_started();
  if (connects_mpi) {
    report_uncaught_exceptions();
    start_mpi_under_torch_launcher(job.facts, request.check_interrupt);
  }
  job.started_mpi = connects_mpi || start_mpi();
  if (job.started_mpi) job.mpi_init_time = Clock::now() - start;

  init_timeout.enter(StartupPhase::exchange);
  job.connect(request.comm.value_or(MPI_COMM_WORLD));
  set_own_name(job.connection->host_map().describe(std::array{job.connection->world().rank}));
  arrange_teardown();
}

void broadcast_settings(RankFacts& facts, const Connection& connection, Findings& findings) {
  facts.rank = connection.world().rank;
  facts.job_size = connection.world().size;
  facts.node_rank = connection.node_rank();
  if (facts.rank == 0 && !facts.settings.contains("seed")) {
    facts.settings["seed"] = {std::to_string(random_bits()), Origin::drawn};
  }
  const Settings rank_zero = broadcast_settings(facts.settings, connection.world());
  if (facts.rank != 0) facts.settings = with_rank_zero(facts.settings, rank_zero, findings);
}

void check_launcher(const LauncherFacts& launcher, Findings& findings) {
  if (auto conflict = launcher_conflict(launcher, mpi_world_size(), mpi_name()))
    findings.errors.push_back(*std::move(conflict));
}

void apply_portable(Target target, const Environment& environment, Findings& findings) {
  if (target == Target::own_process) return make_process_portable(findings);
  // `distinit exec` sets the variables later, but all ranks must learn of an error now.
  static_cast<void>(portable_variables(environment, findings));
}

void bind_to_plan(Job& job, Findings& findings) {
  if (bind_all_threads(job.plan.cpus, findings)) {
    bind_openmp(job.plan.cpus, job.plan.threads.intra_op, findings);
  } else {
    job.plan.cpus = job.facts.cpu.cpus;
  }
}

void log_outcome(const Job& job) {
  const RankPlan& plan = job.plan;
  if (job.facts.settings.at("seed").origin == Origin::drawn) {
    log_notice(fmt::format("drew the master seed {0}; to repeat this run, set DISTINIT_SEED={0}",
                           *job.options.seed));
  }
  for (const auto& [name, setting] : job.facts.settings) {
    log(LogLevel::debug, fmt::format("{} is {} ({})", name, setting.text,
                                     origin_names[static_cast<int>(setting.origin)]));
  }
  log(LogLevel::info,
      fmt::format("seed {}; GPU {} ({}); {} intra-op and {} inter-op threads ({})", plan.seed,
                  plan.gpu.devices.empty() ? "none" : plan.gpu.devices.front().uuid,
                  plan.gpu.reason, plan.threads.intra_op, plan.threads.inter_op,
                  plan.threads.reason));
}

}  // namespace

RankFacts collect_facts(const OptionSources& sources, const Environment& environment,
                        Findings& findings) {
  RankFacts facts{.host = host_name(),
                  .settings = read_settings(sources, environment, findings),
                  .launcher = detect_launcher(environment),
                  .cpu = read_cpu_facts(environment),
                  .tie_breaker = static_cast<std::uint32_t>(random_bits())};
  if (has_launcher_limited_threads(environment)) facts.cpu.omp_num_threads.reset();
  // A script for such a launcher finds its GPU by LOCAL_RANK, so it must see the host's others too.
  if (is_torch_launcher(facts.launcher) && facts.launcher.size > 1)
    facts.settings.emplace("gpu_visibility", Setting{"select", Origin::program_default});
  const Options options = options_of(facts.settings);
  // If gpus=none is only this rank's default, rank 0's value may still override it.
  const bool may_get_gpu =
      options.gpus != "none" ||
      (facts.launcher.rank > 0 && facts.settings.at("gpus").origin < Origin::rank_zero);
  std::optional<InitTimeout> init_timeout;
  if (may_get_gpu) init_timeout.emplace(*options.init_timeout, facts, StartupPhase::gpu_driver);
  facts.gpu = read_gpu_facts(environment, /*ask_driver=*/may_get_gpu);
  return facts;
}

void start_job(const StartRequest& request, Job& job) {
  const Environment environment = read_environment();
  Findings findings;
  job.facts = collect_facts(request.sources, environment, findings);
  job.options = options_of(job.facts.settings);
  set_log_level(*job.options.log_level);

  if (exec_finalized_mpi(environment) && !is_mpi_running()) {
    fail_input(
        "distinit exec has already started and ended MPI on this rank, and MPI cannot start twice; "
        "use distinit exec --mpi-program, or start this program without exec");
  }

  DeviceSetter devices(job.facts, planning_options(job.facts));
  InitTimeout init_timeout(*job.options.init_timeout, job.facts, StartupPhase::mpi_init);
  connect(request, job, init_timeout);
  Channel& channel = *job.world;
  check_launcher(job.facts.launcher, findings);
  broadcast_settings(job.facts, *job.connection, findings);
  job.options = options_of(job.facts.settings);
  set_log_level(*job.options.log_level);

  job.plan = exchange_and_plan(job.facts, *job.connection);
  findings.add(job.plan.findings);
  if (*job.options.portable) apply_portable(request.target, environment, findings);
  check_kept_variables(job.plan, job.options, environment, request.target, findings);
  agree_on_errors(channel, findings, ErrorKind::input);

  init_timeout.enter(StartupPhase::apply);
  // The program that `distinit exec` runs starts its own CUDA, so this process's does not matter.
  if (request.target == Target::own_process) devices.apply(job.plan.gpu, job.options, findings);
  agree_on_errors(channel, findings, ErrorKind::system);
  devices.keep();
  if (job.options.bind == Bind::cores) bind_to_plan(job, findings);
  set_thread_runtimes(job.plan.threads.intra_op, findings);
  for (const auto& [name, value] :
       variables_for(job.plan, job.options, environment, request.target)) {
    write_variable(name, value);
  }

  job.plan.findings = findings;
  agree_on_warnings(channel, job.options, job.plan);
  job.progress->set_timeout(*job.options.collective_timeout);
  log_outcome(job);
  report_event(event::joined, fmt::format("{} {}", job.facts.rank, job.facts.host));
}

}  // namespace distinit::detail
