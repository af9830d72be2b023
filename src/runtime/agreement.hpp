#pragma once

#include "collective/channel.hpp"
#include "plan/plan.hpp"

// The last stage of start-up, in which the ranks share their errors and warnings.

namespace distinit::detail {

/// Collective. If any rank has errors, all throw the same one.
void agree_on_errors(Channel& channel, const Findings& findings, ErrorKind kind);

/// Collective. Logs the plan's warnings, and merges equal ones from several ranks. With
/// `deterministic` or `portable`, rank 0 also warns if the ranks differ in something that changes
/// the bits.
void agree_on_warnings(Channel& channel, const Options& options, RankPlan& plan);

}  // namespace distinit::detail
