#pragma once

#include <span>

#include "plan/plan.hpp"

namespace distinit::detail {

/// Fills each plan's `threads` from its `cpus`, and adds to its findings.
void plan_threads(std::span<const RankFacts> ranks, std::span<const Options> options,
                  std::span<RankPlan> plans);

}  // namespace distinit::detail
