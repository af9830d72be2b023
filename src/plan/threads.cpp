// Chooses each rank's thread counts. Unless an option or OMP_NUM_THREADS decides, a rank gets its
// share of the cores and of the cgroup's CPU quota, which is called its budget.

#include "plan/threads.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "options/values.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// A rank's share of the cores and of the quota. A core that n ranks may use counts 1/n for each.
struct CpuShare {
  std::size_t own_cores = 0;
  double cores = 0;
  double quota = std::numeric_limits<double>::infinity();

  // The small addend makes three thirds count as one core, despite rounding.
  [[nodiscard]] int budget() const {
    return std::max(1, static_cast<int>(std::min(cores, quota) + 1e-6));
  }
};

std::set<int> cores_of(std::span<const int> cpus, const CpuFacts& facts) {
  std::set<int> cores;
  for (const int cpu : cpus) {
    const auto index = std::ranges::lower_bound(facts.cpus, cpu) - facts.cpus.begin();
    const bool is_described = index < std::ssize(facts.cores) && index < std::ssize(facts.cpus) &&
                              facts.cpus[index] == cpu;
    cores.insert(is_described ? facts.cores[index] : cpu);
  }
  return cores;
}

std::vector<CpuShare> cpu_shares(std::span<const RankFacts> ranks,
                                 std::span<const RankPlan> plans) {
  std::vector<std::set<int>> cores(ranks.size());
  std::map<int, int> ranks_on_core;
  std::map<std::string, int> ranks_in_cgroup;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    cores[i] = cores_of(plans[i].cpus, ranks[i].cpu);
    for (const int core : cores[i]) ++ranks_on_core[core];
    for (const CpuQuota& quota : ranks[i].cpu.quotas) ++ranks_in_cgroup[quota.group];
  }

  std::vector<CpuShare> shares(ranks.size());
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    shares[i].own_cores = cores[i].size();
    for (const int core : cores[i]) shares[i].cores += 1.0 / ranks_on_core[core];
    for (const CpuQuota& quota : ranks[i].cpu.quotas) {
      shares[i].quota = std::min(shares[i].quota, quota.cpus / ranks_in_cgroup[quota.group]);
    }
  }
  return shares;
}

/// OMP_NUM_THREADS may list a count for each level of nesting.
std::optional<int> openmp_request(const CpuFacts& facts, Findings& findings) {
  if (!facts.omp_num_threads) return std::nullopt;
  const auto count = parse_number<int>(trimmed(split(*facts.omp_num_threads, ',').front()));
  if (count && *count >= 1 && *count <= max_threads) return count;
  findings.warnings.push_back(
      fmt::format("OMP_NUM_THREADS is {}, and is ignored; use a count from 1 to {}",
                  in_quotes(*facts.omp_num_threads), max_threads));
  return std::nullopt;
}

/// Sets the plan's intra-op thread count. Returns true if no setting chose it, so that it is the
/// budget.
bool choose_intra_op(const CpuFacts& facts, const Options& options, const CpuShare& share,
                     RankPlan& plan) {
  const auto choose = [&](int count, std::string reason) {
    plan.threads.intra_op = count;
    plan.threads.reason = std::move(reason);
    return false;
  };
  if (!*options.allow_parallel_threads) return choose(1, "allow_parallel_threads is off");
  if (*options.intra_op_threads > 0) return choose(*options.intra_op_threads, "intra_op_threads");

  const auto openmp = openmp_request(facts, plan.findings);
  if (*options.deterministic) {
    if (openmp.value_or(1) != 1) {
      plan.findings.warnings.push_back(fmt::format(
          "OMP_NUM_THREADS is {0}, but deterministic means 1 thread, since the count changes the "
          "bits; unset it, or set intra_op_threads={0}",
          *openmp));
    }
    return choose(1, "deterministic");
  }
  if (openmp) return choose(*openmp, "OMP_NUM_THREADS");

  choose(share.budget(), share.quota < share.cores
                             ? fmt::format("its share of the CPU quota, {:.3g}", share.quota)
                             : fmt::format("its share of {}", counted(share.own_cores, "core")));
  return true;
}

}  // namespace

std::optional<NarrowBinding> narrow_binding(const RankFacts& rank, std::size_t ranks_on_host) {
  const std::size_t machine_cores =
      rank.cpu.machine_cpus / std::max<std::size_t>(rank.cpu.cpus.size(), 1);
  if (rank.launcher.name.empty() || cores_of(rank.cpu.cpus, rank.cpu).size() != 1 ||
      machine_cores < 2 * ranks_on_host) {
    return std::nullopt;
  }
  return NarrowBinding{machine_cores, rank.launcher.name == "srun" ? "srun --cpus-per-task"
                                                                   : "mpirun --bind-to none"};
}

std::string NarrowBinding::warning() const {
  return fmt::format(
      "the launcher bound this rank to 1 of {} cores, so it gets 1 thread. For more, use {}",
      machine_cores, remedy);
}

void plan_threads(std::span<const RankFacts> ranks, std::span<const Options> options,
                  std::span<RankPlan> plans) {
  const std::vector<CpuShare> shares = cpu_shares(ranks, plans);
  bool has_warned_of_binding = false;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    ThreadPlan& threads = plans[i].threads;
    threads.budget = shares[i].budget();
    const bool by_budget = choose_intra_op(ranks[i].cpu, options[i], shares[i], plans[i]);

    const int asked = *options[i].allow_parallel_threads ? *options[i].inter_op_threads : 1;
    const int automatic = threads.intra_op >= 4 ? 2 : 1;
    threads.inter_op = asked > 0 ? asked : automatic;

    if (!by_budget || has_warned_of_binding || shares[i].quota < 2) continue;
    if (const auto binding = narrow_binding(ranks[i], ranks.size())) {
      plans[i].findings.warnings.push_back(binding->warning());
      has_warned_of_binding = true;
    }
  }
}

}  // namespace distinit::detail
