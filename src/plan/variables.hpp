#pragma once

#include "plan/plan.hpp"
#include "support/environment.hpp"

namespace distinit::detail {

enum class Target {
  /// This process, which gets the plan by function calls too, and its children.
  own_process,
  /// A program that knows nothing of distinit.
  other_program,
};

/// The variables to set for the plan's threads, memory and determinism. The user's values in
/// `inherited` are kept, except that the thread counts of our own process's children follow the
/// plan.
[[nodiscard]] Environment variables_for(const RankPlan& plan, const Options& options,
                                        const Environment& inherited, Target target);

/// Warns of the values in `inherited` that are kept although they defeat an option, and of a memory
/// limit that no variable can carry.
void warn_of_kept_variables(const RankPlan& plan, const Options& options,
                            const Environment& inherited, Target target, Findings& findings);

}  // namespace distinit::detail
