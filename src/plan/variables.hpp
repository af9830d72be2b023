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
/// plan. Our flag is added to the user's `XLA_FLAGS`.
[[nodiscard]] Environment variables_for(const RankPlan& plan, const Options& options,
                                        const Environment& inherited, Target target);

/// Finds the values in `inherited` that are kept although they defeat an option, and a memory limit
/// that no variable can carry. A value that keeps results from repeating is an error.
void check_kept_variables(const RankPlan& plan, const Options& options,
                          const Environment& inherited, Target target, Findings& findings);

}  // namespace distinit::detail
