#include "plan/plan.hpp"

#include <numeric>
#include <unordered_map>

#include "plan/gpus.hpp"
#include "plan/threads.hpp"
#include "support/mix.hpp"

namespace distinit::detail {

std::vector<RankPlan> plan_machine(std::span<const RankFacts> ranks) {
  std::vector<RankPlan> plans(ranks.size());
  std::vector<Options> options(ranks.size());
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    options[i] = options_of(ranks[i].settings);
    plans[i].seed =
        rank_seed(options[i].seed.value_or(0), ranks[i].rank, *options[i].seed_derivation);
    plans[i].cpus = ranks[i].cpu.cpus;
  }
  plan_gpus(ranks, options, plans);
  plan_threads(ranks, options, plans);
  return plans;
}

std::uint64_t rank_seed(std::uint64_t master_seed, int rank, SeedDerivation derivation) {
  const auto index = static_cast<std::uint64_t>(rank);
  if (derivation == SeedDerivation::offset) return master_seed + index;

  // Many generators keep only the low 32 bits. There, ranks stand an odd stride apart, so that no
  // two of a job meet, and 4096 master seeds in a row fit in between for a million ranks.
  constexpr std::uint64_t stride = 4097;
  auto low = static_cast<std::uint32_t>(master_seed + mixed(master_seed >> 32U) + stride * index);
  low = (low ^ (low >> 16U)) * 0x85EBCA6BU;
  low = (low ^ (low >> 13U)) * 0xC2B2AE35U;
  low ^= low >> 16U;
  const std::uint64_t high = mixed(mixed(master_seed) + index + 1) >> 32U;
  return (high << 32U) | low;
}

std::vector<int> machines_of(std::span<const std::vector<std::uint64_t>> gpus_by_host) {
  std::vector<int> machine(gpus_by_host.size());
  std::iota(machine.begin(), machine.end(), 0);
  const auto root_of = [&](int host) {
    while (machine[host] != host) host = machine[host] = machine[machine[host]];
    return host;
  };

  std::unordered_map<std::uint64_t, int> first_seen_by;
  for (int host = 0; host < std::ssize(machine); ++host) {
    for (const std::uint64_t gpu : gpus_by_host[host]) {
      const int earlier = root_of(first_seen_by.emplace(gpu, host).first->second);
      const int own = root_of(host);
      machine[std::max(earlier, own)] = std::min(earlier, own);
    }
  }
  for (int host = 0; host < std::ssize(machine); ++host) machine[host] = root_of(host);
  return machine;
}

}  // namespace distinit::detail
