#pragma once

#include <numeric>
#include <string>
#include <vector>

#include "facts/facts.hpp"
#include "mocks/machine.hpp"

// Made-up machines for the planner.

namespace distinit::test {

inline std::string made_up_uuid(int gpu) { return mock::gpu_uuid(gpu, 0); }

inline detail::GpuFacts made_up_gpus(int count, std::optional<std::string> inherited = {}) {
  detail::GpuFacts facts{.inherited = std::move(inherited)};
  for (int gpu = 0; gpu < count; ++gpu) {
    facts.devices.push_back({.uuid = made_up_uuid(gpu),
                             .pci_bus_id = fmt::format("0000:{:02x}:00.0", mock::pci_bus(gpu)),
                             .name = "A",
                             .total_bytes = 1U << 30U,
                             .free_bytes = 1U << 30U});
  }
  return facts;
}

/// One hardware thread a core.
inline detail::CpuFacts made_up_cpus(int first, int count, int machine_cpus) {
  std::vector<int> cpus(count);
  std::iota(cpus.begin(), cpus.end(), first);
  return {.cpus = cpus, .cores = cpus, .machine_cpus = machine_cpus};
}

using OptionTexts = std::vector<std::pair<std::string, std::string>>;

/// The ranks of one host under mpirun, which all see `gpus` and 8 cores.
inline std::vector<detail::RankFacts> made_up_ranks(int count, const detail::GpuFacts& gpus = {},
                                                    const OptionTexts& options = {}) {
  std::vector<detail::RankFacts> ranks(count);
  for (int rank = 0; rank < count; ++rank) {
    ranks[rank].rank = rank;
    ranks[rank].job_size = count;
    ranks[rank].launcher = {"mpirun", true, rank, count, rank, count};
    ranks[rank].gpu = gpus;
    ranks[rank].cpu = made_up_cpus(0, 8, 8);
    for (const auto& [name, text] : options) ranks[rank].settings[name] = {text};
  }
  return ranks;
}

}  // namespace distinit::test
