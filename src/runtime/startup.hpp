#pragma once

#include <mpi.h>

#include <optional>

#include "collective/job.hpp"
#include "options/settings.hpp"
#include "plan/variables.hpp"

namespace distinit::detail {

/// The arguments of `dist_init()`, from C++, Python or `distinit exec`.
struct StartRequest {
  OptionSources sources{};
  std::optional<MPI_Comm> comm{};
  Target target = Target::own_process;
  /// Whether this process runs its parent's program, as a data loader's worker does. If the parent
  /// is a rank, the worker gets a copy of that rank's context.
  bool is_worker = false;
  /// Is called now and then while the rank waits for others under torchrun, and may throw.
  void (*check_interrupt)() = [] {};
};

/// A process has one job, which `dist_init()` starts.
[[nodiscard]] Job& the_job();

/// Collects all that a rank can find out before MPI starts.
[[nodiscard]] RankFacts collect_facts(const OptionSources& sources, const Environment& environment,
                                      Findings& findings);

/// Starts the job on the first call, and returns its context on every call.
DISTINIT_NO_DANGLING Context& start_once(const StartRequest& request);

/// Collective. Runs the stages of start-up. If any rank fails, all ranks throw the same error.
void start_job(const StartRequest& request, Job& job);

}  // namespace distinit::detail
