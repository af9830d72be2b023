#pragma once

#include <span>
#include <vector>

#include "plan/plan.hpp"

namespace distinit::detail {

inline constexpr int unknown_numa_node = -1;

/// Whether the rank has the option `bind=cores`.
[[nodiscard]] bool binds_cores(const RankFacts& rank);

/// Returns the topology that one of a machine's `ranks` has read. Any of the ranks' CPUs that it
/// does not list go into an extra node, `unknown_numa_node`. Without a topology, all CPUs do.
[[nodiscard]] Topology machine_topology(std::span<const RankFacts> ranks);

/// Returns the numbers of the NUMA nodes nearest to a GPU, or none if they are unknown.
[[nodiscard]] std::vector<int> numa_nodes_near(const Topology& topology,
                                               std::string_view pci_bus_id);

/// Chooses the CPUs of each rank on a machine, near the GPUs in its plan. With `bind=cores`, ranks
/// share a core only if their affinity masks leave no other way. The arguments are indexed alike.
void plan_cores(std::span<const RankFacts> ranks, std::span<const Options> options,
                std::span<RankPlan> plans);

}  // namespace distinit::detail
