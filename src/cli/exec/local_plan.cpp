#include "cli/exec/local_plan.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "facts/files.hpp"
#include "facts/launcher.hpp"
#include "facts/processes.hpp"
#include "plan/cores.hpp"
#include "plan/visible_devices.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using detail::Environment;
using detail::RankFacts;

constexpr int max_local_ranks = 4096;

/// Slurm may write a count as "a100:2".
int count_from(const Environment& environment, std::string_view name) {
  const std::string text = detail::variable(environment, name).value_or("");
  return std::max(0, detail::parse_number<int>(detail::split(text, ':').back()).value_or(0));
}

int ceil_div(int count, int parts) { return count / parts + (count % parts > 0 ? 1 : 0); }

detail::LauncherFacts launcher_of_process(pid_t process) {
  return detail::detect_launcher(detail::environment_of_process(process));
}

std::optional<int> ranks_on_own_host(const detail::LauncherFacts& launcher,
                                     const Environment& environment) {
  if (launcher.name.empty() || launcher.size == 1) return 1;
  if (launcher.local_size) return launcher.local_size;
  // Flux does not report the local size, but as a rule spreads its tasks evenly.
  const int hosts = count_from(environment, "FLUX_JOB_NNODES");
  if (launcher.name != "Flux" || !launcher.size || hosts == 0) return std::nullopt;
  // The job's last rank is the last of its host.
  if (launcher.rank == *launcher.size - 1 && launcher.local_rank == 0) return 1;
  return ceil_div(*launcher.size, hosts);
}

/// How many neighbouring ranks see this rank's GPUs. Schedulers can show each task its own.
int ranks_per_pool(const RankFacts& own, int local_size, const Environment& environment) {
  const auto seen = static_cast<int>(visible_gpus(own.gpu).size());
  const std::string& launcher = own.launcher.name;
  if (seen == 0) return local_size;
  if (launcher == "srun") {
    if (count_from(environment, "SLURM_GPUS_PER_TASK") == seen) return 1;
    return ceil_div(local_size, std::max(1, count_from(environment, "SLURM_GPUS_ON_NODE") / seen));
  }
  const bool assigns_gpus = launcher == "Flux" || launcher == "jsrun";
  return assigns_gpus && seen == options_of(own.settings).gpus_per_rank ? 1 : local_size;
}

detail::RankPlan failed_plan(std::string_view why) {
  return {
      .findings = {
          .errors = {fmt::format(
              "--mpi-program cannot plan, since {}, or call dist_init() in the program", why)}}};
}

}  // namespace

int launcher_cpu_count(const RankFacts& own, const Environment& environment) {
  if (own.launcher.name == "srun") {
    return std::min(count_from(environment, "SLURM_CPUS_ON_NODE"), own.cpu.machine_cpus);
  }
  if (own.launcher.name.empty()) return 0;

  // Wrapper scripts may stand between this process and the launcher's daemon.
  pid_t daemon = getppid();
  for (; daemon > 0; daemon = detail::parent_of_process(daemon)) {
    const detail::LauncherFacts launcher = launcher_of_process(daemon);
    if (launcher.name != own.launcher.name || launcher.rank != own.launcher.rank) break;
  }
  std::vector<cpu_set_t> mask(16);  // Room for 16,384 CPUs.
  const std::size_t bytes = mask.size() * sizeof(cpu_set_t);
  return sched_getaffinity(daemon, bytes, mask.data()) == 0 ? CPU_COUNT_S(bytes, mask.data()) : 0;
}

detail::RankPlan plan_without_mpi(RankFacts own, const Environment& environment,
                                  int launcher_cpus) {
  const int expected = ranks_on_own_host(own.launcher, environment).value_or(0);
  const int local_rank = own.launcher.local_rank.value_or(expected == 1 ? 0 : expected);
  // A local rank beyond the expected number shows that this host has more than an even share.
  const bool is_extra = expected > 0 && !own.launcher.local_size &&
                        own.launcher.local_rank >= expected &&
                        local_rank < std::min(own.launcher.size.value_or(0), max_local_ranks);
  const int local_size = is_extra ? local_rank + 1 : expected;
  const std::string uneven = fmt::format(
      "{} does not say how many ranks share this host, which has more than the even "
      "share of {}",
      own.launcher.name, expected);
  if (is_extra && binds_cores(own))
    return failed_plan(uneven + ", so that ranks would get the same cores; use bind=none");
  if (local_rank >= local_size || local_size > max_local_ranks) {
    return failed_plan(fmt::format(
        "{} does not say how many ranks share this host; use mpirun or srun", own.launcher.name));
  }
  const int sharing_gpus = ranks_per_pool(own, local_size, environment);
  if (sharing_gpus > 1 && options_of(own.settings).gpus->starts_with("free")) {
    return failed_plan(
        "ranks that query the free memory independently may pick the same GPU; name the GPUs");
  }

  // A launcher that binds gives out equal parts, such as sockets. It does not say which rank has
  // which part.
  const int parts = std::max(1, launcher_cpus / static_cast<int>(own.cpu.cpus.size()));
  const bool cannot_bind = binds_cores(own) && parts > 1 && local_size > parts;
  if (cannot_bind) own.settings.erase("bind");
  // Local ranks that see different GPUs would each compute a different assignment of the shared
  // cores.
  if (own.topology && parts == 1 && sharing_gpus < local_size) own.topology->gpus.clear();

  std::optional<detail::Topology> topology = std::exchange(own.topology, std::nullopt);
  std::vector<RankFacts> ranks(local_size, own);
  ranks.front().topology = std::move(topology);
  for (int other = 0; other < local_size; ++other) {
    if (other / sharing_gpus != local_rank / sharing_gpus) ranks[other].settings["gpus"] = {"none"};
    if (other % parts != local_rank % parts) ranks[other].cpu.cpus.clear();
  }
  const std::vector<detail::RankPlan> plans = plan_machine(ranks);
  detail::RankPlan plan = plans[local_rank];
  for (const detail::RankPlan& other : plans) {
    if (plan.findings.errors.empty()) plan.findings.errors = other.findings.errors;
  }
  if (is_extra && plan.threads.intra_op == plan.threads.budget && plan.threads.budget > 1) {
    plan.findings.warnings.push_back(uneven +
                                     ", so its ranks take too many threads; set intra_op_threads");
  }
  if (cannot_bind) {
    plan.findings.warnings.emplace_back(
        "bind=cores is ignored: the launcher has bound several ranks to the same CPUs, and "
        "--mpi-program cannot ask which. Use mpirun --bind-to none or srun --cpu-bind=none");
  }
  return plan;
}

}  // namespace distinit::cli
