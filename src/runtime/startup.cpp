#include "runtime/startup.hpp"

#include <fmt/core.h>

#include <random>

#include "facts/gpus.hpp"
#include "facts/launcher.hpp"
#include "facts/processor.hpp"
#include "runtime/affinity.hpp"
#include "runtime/agreement.hpp"
#include "runtime/devices.hpp"
#include "runtime/exchange.hpp"
#include "runtime/teardown.hpp"
#include "runtime/thread_runtimes.hpp"
#include "runtime/watchdog.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace distinit::detail {
namespace {

void connect(const StartRequest& request, Job& job, Watchdog& watchdog) {
  if (job.connection) return;
  if (request.comm &&
      (*request.comm == MPI_COMM_NULL || (*request.comm != MPI_COMM_WORLD && !is_mpi_running()))) {
    fail_input("dist_init() was given no valid communicator; call MPI_Init and make one first");
  }
  const Clock::time_point start = Clock::now();
  job.started_mpi = start_mpi();
  if (job.started_mpi) job.mpi_init_time = Clock::now() - start;

  watchdog.enter(Phase::exchange);
  job.connection.emplace(request.comm.value_or(MPI_COMM_WORLD));
  set_own_name(
      job.connection->channel().roster().describe(std::array{job.connection->world().rank}));
  arrange_teardown();
}

std::uint64_t drawn_seed() {
  std::random_device entropy;
  return (std::uint64_t{entropy()} << 32U) | entropy();
}

void hear_rank_zero(RankFacts& facts, const Connection& connection, Findings& findings) {
  facts.rank = connection.world().rank;
  facts.job_size = connection.world().size;
  facts.node_rank = connection.node_rank();
  if (facts.rank == 0 && !facts.settings.contains("seed")) {
    facts.settings["seed"] = {std::to_string(drawn_seed()), Origin::drawn};
  }
  const Settings rank_zero = broadcast_settings(facts.settings, connection.world().comm);
  if (facts.rank != 0) facts.settings = with_rank_zero(facts.settings, rank_zero, findings);
}

void check_launcher(const LauncherFacts& launcher, Findings& findings) {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (auto conflict = launcher_conflict(launcher, size, mpi_name()))
    findings.errors.push_back(*std::move(conflict));
}

void bind_to_plan(Job& job, Findings& findings) {
  if (!bind_all_threads(job.plan.cpus, findings)) job.plan.cpus = job.facts.cpu.cpus;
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
                  .luck = std::random_device()()};
  facts.gpu = read_gpu_facts(environment, /*ask_driver=*/options_of(facts.settings).gpus != "none");
  return facts;
}

void start_job(const StartRequest& request, Job& job) {
  const Environment environment = read_environment();
  Findings findings;
  job.facts = collect_facts(request.sources, environment, findings);
  job.options = options_of(job.facts.settings);
  set_log_level(*job.options.log_level);

  if (has_spent_mpi(environment) && !is_mpi_running()) {
    fail_input(
        "distinit exec has already started and ended MPI on this rank, and MPI cannot start twice; "
        "use distinit exec --mpi-program, or start this program without exec");
  }

  DeviceSetter devices(job.facts, planning_options(job.facts));
  Watchdog watchdog(*job.options.init_timeout, job.facts);
  connect(request, job, watchdog);
  Channel& channel = job.connection->channel();
  check_launcher(job.facts.launcher, findings);
  hear_rank_zero(job.facts, *job.connection, findings);
  job.options = options_of(job.facts.settings);
  set_log_level(*job.options.log_level);

  job.plan = exchange_and_plan(job.facts, *job.connection);
  findings.add(job.plan.findings);
  agree_on_errors(channel, findings, ErrorKind::input);

  watchdog.enter(Phase::apply);
  // Another program starts CUDA afresh, whatever has become of it in this one.
  if (request.audience == Audience::own_process) devices.apply(job.plan.gpu, job.options, findings);
  agree_on_errors(channel, findings, ErrorKind::system);
  devices.keep();
  if (job.options.bind == Bind::cores) bind_to_plan(job, findings);
  set_thread_runtimes(job.plan.threads.intra_op, findings);
  for (const auto& [name, value] :
       variables_for(job.plan, job.options, environment, request.audience)) {
    write_variable(name, value);
  }

  job.plan.findings = findings;
  agree_on_warnings(channel, job.options, job.plan);
  channel.set_timeout(*job.options.collective_timeout);
  log_outcome(job);
}

}  // namespace distinit::detail
