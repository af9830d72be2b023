#pragma once

#include <distinit/context.hpp>

#include "plan/plan.hpp"
#include "transport/connection.hpp"

// Start-up's collectives. They block, under the watchdog's deadline.

namespace distinit::detail {

[[nodiscard]] Settings broadcast_settings(const Settings& own, const Comm& comm);

/// The first rank of each host collects its ranks' facts, plans, and hands out the plans. It adds
/// the topology to its `own` facts if any of them binds.
[[nodiscard]] RankPlan exchange_and_plan(RankFacts& own, const Connection& connection);

/// Collective, after start-up. The whole job on rank 0, and nothing on the others.
[[nodiscard]] Placement gather_placement(const Context& dist);

}  // namespace distinit::detail
