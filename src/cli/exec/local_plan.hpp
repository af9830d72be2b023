#pragma once

#include "plan/plan.hpp"
#include "support/environment.hpp"

// Plans for `distinit exec --mpi-program`, which must leave MPI_Init to the program.

namespace distinit::cli {

/// How many hardware threads the launcher had available on this host.
[[nodiscard]] int launcher_cpu_count(const detail::RankFacts& own,
                                     const detail::Environment& environment);

/// The plan of a rank that cannot communicate with the others. Each local rank plans for the whole
/// host, and assumes that the others have its own facts unless the launcher's variables say
/// otherwise. The errors are those of any rank of the host, so that they fail together.
[[nodiscard]] detail::RankPlan plan_without_mpi(detail::RankFacts own,
                                                const detail::Environment& environment,
                                                int launcher_cpus);

}  // namespace distinit::cli
