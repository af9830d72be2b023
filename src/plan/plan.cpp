// The entry points of planning, which gives each rank its seed, GPUs, cores and thread counts.
// These are pure functions of the ranks' facts.

#include "plan/plan.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "plan/cores.hpp"
#include "plan/gpus.hpp"
#include "plan/threads.hpp"
#include "plan/visible_devices.hpp"
#include "support/mix.hpp"

namespace distinit::detail {

std::vector<RankPlan> plan_machine(std::span<const RankFacts> ranks) {
  std::vector<RankPlan> plans(ranks.size());
  std::vector<Options> options(ranks.size());
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    options[i] = planning_options(ranks[i]);
    plans[i].seed =
        rank_seed(options[i].seed.value_or(0), ranks[i].rank, *options[i].seed_derivation);
  }
  plan_gpus(ranks, options, plans);
  plan_cores(ranks, options, plans);
  plan_threads(ranks, options, plans);
  return plans;
}

Placement plan_job(std::vector<RankFacts> ranks) {
  std::vector<std::vector<std::uint64_t>> gpus_by_host;
  for (const RankFacts& rank : ranks) {
    gpus_by_host.resize(std::max<std::size_t>(gpus_by_host.size(), rank.node_rank + 1));
    for (const VisibleGpu& gpu : visible_gpus(rank.gpu)) {
      if (gpu.is_known) gpus_by_host[rank.node_rank].push_back(hash_of(gpu.device.uuid));
    }
  }
  const std::vector<int> machine_of = machines_of(gpus_by_host);
  std::map<int, std::vector<RankFacts>> machines;
  for (const RankFacts& rank : ranks) machines[machine_of[rank.node_rank]].push_back(rank);

  std::vector<RankPlan> plans(ranks.size());
  for (const auto& [machine, members] : machines) {
    std::vector<RankPlan> planned = plan_machine(members);
    for (std::size_t i = 0; i < members.size(); ++i) plans[members[i].rank] = std::move(planned[i]);
  }
  return {std::move(ranks), std::move(plans)};
}

int ranks_outside_job(const RankFacts& rank, std::span<const RankFacts> ranks) {
  if (rank.job_size >= rank.launcher.size.value_or(0)) return 0;
  const auto inside = std::ranges::count(ranks, rank.node_rank, &RankFacts::node_rank);
  return static_cast<int>(
      std::max<std::ptrdiff_t>(0, rank.launcher.local_size.value_or(0) - inside));
}

Options planning_options(const RankFacts& rank) {
  Options options = options_of(rank.settings);
  const std::optional<int> kept = rank.launcher.gpus_from_exec;
  if (!kept || options.gpus == "none") return options;

  std::string first_few;
  for (int gpu = 0; gpu < *kept; ++gpu) first_few += (gpu > 0 ? "," : "") + std::to_string(gpu);
  options.gpus = *kept > 0 ? first_few : "auto";
  options.gpus_per_rank = std::max(*kept, 1);
  options.gpu_overflow = GpuOverflow::share;
  return options;
}

std::uint64_t rank_seed(std::uint64_t master_seed, int rank, SeedDerivation derivation) {
  if (derivation == SeedDerivation::shared) return master_seed;
  const auto index = static_cast<std::uint64_t>(rank);
  if (derivation == SeedDerivation::offset) return master_seed + index;

  // Many generators use only a seed's low 32 bits. Before those bits are scrambled, the ranks are
  // an odd stride apart, so no two ranks of a job collide. The stride also keeps 4096 consecutive
  // master seeds from colliding, for up to a million ranks.
  constexpr std::uint64_t stride = 4097;
  auto low = static_cast<std::uint32_t>(master_seed + mixed(master_seed >> 32U) + stride * index);
  // MurmurHash3's 32-bit finalizer, which is a bijection.
  low = (low ^ (low >> 16U)) * 0x85EBCA6BU;
  low = (low ^ (low >> 13U)) * 0xC2B2AE35U;
  low ^= low >> 16U;
  const std::uint64_t high = mixed(mixed(master_seed) + index + 1) >> 32U;
  return (high << 32U) | low;
}

std::vector<int> machines_of(std::span<const std::vector<std::uint64_t>> gpus_by_host) {
  // This is union-find, in which a set's root is its lowest host.
  std::vector<int> machine(gpus_by_host.size());
  std::iota(machine.begin(), machine.end(), 0);
  const auto root_of = [&](int host) {
    while (machine[host] != host) host = machine[host] = machine[machine[host]];
    return host;
  };

  // Sorted rather than hashed, since a table of a million GPUs misses the cache at every lookup.
  std::vector<std::pair<std::uint64_t, int>> gpu_hosts;
  gpu_hosts.reserve(std::transform_reduce(gpus_by_host.begin(), gpus_by_host.end(), std::size_t{0},
                                          std::plus(), std::ranges::size));
  for (int host = 0; host < std::ssize(machine); ++host) {
    for (const std::uint64_t gpu : gpus_by_host[host]) gpu_hosts.emplace_back(gpu, host);
  }
  std::ranges::sort(gpu_hosts);
  for (std::size_t i = 1; i < gpu_hosts.size(); ++i) {
    if (gpu_hosts[i].first != gpu_hosts[i - 1].first) continue;
    const int one = root_of(gpu_hosts[i - 1].second);
    const int other = root_of(gpu_hosts[i].second);
    machine[std::max(one, other)] = std::min(one, other);
  }
  for (int host = 0; host < std::ssize(machine); ++host) machine[host] = root_of(host);
  return machine;
}

}  // namespace distinit::detail
