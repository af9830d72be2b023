#pragma once

#include "plan/plan.hpp"
#include "support/environment.hpp"

namespace distinit::detail {

/// Who a plan is applied to.
enum class Target {
  /// This process, which also gets the plan by function calls, and its children.
  own_process,
  /// The program that `distinit exec` runs, which only environment variables can reach.
  other_program,
};

/// Returns the environment variables that carry the plan's thread counts, memory settings and
/// determinism. The user's values in `inherited` are kept, with two exceptions. For `own_process`
/// the thread counts always follow the plan, and our flag is appended to the user's `XLA_FLAGS`.
[[nodiscard]] Environment variables_for(const RankPlan& plan, const Options& options,
                                        const Environment& inherited, Target target);

/// Reports the user's variables that are kept although they defeat an option, and a memory limit
/// that no variable can carry. A value that breaks determinism is an error, and the rest are
/// warnings.
void check_kept_variables(const RankPlan& plan, const Options& options,
                          const Environment& inherited, Target target, Findings& findings);

}  // namespace distinit::detail
