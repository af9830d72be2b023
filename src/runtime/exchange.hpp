#pragma once

#include <distinit/context.hpp>

#include "plan/plan.hpp"
#include "transport/connection.hpp"

// The collectives by which start-up exchanges settings, facts and plans. They block without a
// deadline of their own, since `InitTimeout` limits all of start-up.

namespace distinit::detail {

/// Returns rank 0's settings.
[[nodiscard]] Settings broadcast_settings(const Settings& own, const Comm& comm);

/// The first rank of each host gathers its ranks' facts, plans for them, and scatters the plans. If
/// a rank binds cores, the first rank also adds the topology to its `own` facts.
[[nodiscard]] RankPlan exchange_and_plan(RankFacts& own, const Connection& connection);

/// Collective, for use after start-up. Returns all ranks' facts and plans on rank 0, and none
/// elsewhere.
[[nodiscard]] Placement gather_placement(const Context& dist);

}  // namespace distinit::detail
