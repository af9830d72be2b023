#pragma once

#include <span>
#include <vector>

#include "plan/plan.hpp"

namespace distinit::detail {

[[nodiscard]] bool binds_cores(const RankFacts& rank);

/// The topology that one of a machine's `ranks` carries. CPUs of theirs that it does not list, or
/// all of them if there is none, make up a last NUMA node with the number -1.
[[nodiscard]] Topology machine_topology(std::span<const RankFacts> ranks);

/// The numbers of the NUMA nodes nearest to a GPU; none if that is not known.
[[nodiscard]] std::vector<int> numa_nodes_near(const Topology& topology,
                                               std::string_view pci_bus_id);

/// Fills each plan's `cpus`, given its `gpu`, and adds to its findings. With `bind=cores`, ranks
/// share a core only if their affinity masks leave no other way.
void plan_cores(std::span<const RankFacts> ranks, std::span<const Options> options,
                std::span<RankPlan> plans);

}  // namespace distinit::detail
