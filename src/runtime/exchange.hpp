#pragma once

#include <mpi.h>

#include <string>
#include <string_view>
#include <vector>

#include "plan/plan.hpp"
#include "transport/connection.hpp"

// Start-up's collectives. They block, under the watchdog's deadline.

namespace distinit::detail {

/// From rank 0 of `comm`.
void broadcast_text(std::string& text, MPI_Comm comm);

[[nodiscard]] std::vector<std::string> all_gather_texts(std::string_view text, MPI_Comm comm);

[[nodiscard]] Settings broadcast_settings(const Settings& own, MPI_Comm comm);

/// The first rank of each host collects its ranks' facts, plans, and hands out the plans. It adds
/// the topology to its `own` facts if any of them binds.
[[nodiscard]] RankPlan exchange_and_plan(RankFacts& own, const Connection& connection);

/// Collective, after start-up. The whole job on rank 0, and nothing on the others.
[[nodiscard]] Placement gather_placement(const Context& dist);

}  // namespace distinit::detail
