#pragma once

#include "collective/channel.hpp"
#include "plan/plan.hpp"

namespace distinit::detail {

/// Collective. If any rank has errors, all throw the same one.
void agree_on_errors(Channel& channel, const Findings& findings, ErrorKind kind);

/// Collective. Logs the plan's warnings, equal ones once for all ranks. With `deterministic`, rank
/// 0 also warns if the ranks differ in something that changes bits.
void agree_on_warnings(Channel& channel, const Options& options, RankPlan& plan);

}  // namespace distinit::detail
