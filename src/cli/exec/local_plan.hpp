#pragma once

#include "plan/plan.hpp"
#include "support/environment.hpp"

namespace distinit::cli {

/// How many hardware threads the launcher had to deal out on this host.
[[nodiscard]] int launcher_cpu_count(const detail::RankFacts& own,
                                     const detail::Environment& environment);

/// The plan of a rank that cannot talk to the others. It plans for its whole host, as each of its
/// neighbours does, taking them to be as like itself as the launcher's variables allow. The errors
/// are those of any rank of the host, so that they fail together.
[[nodiscard]] detail::RankPlan plan_without_mpi(detail::RankFacts own,
                                                const detail::Environment& environment,
                                                int launcher_cpus);

}  // namespace distinit::cli
