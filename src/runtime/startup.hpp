#pragma once

#include <mpi.h>

#include <optional>

#include "collective/job.hpp"
#include "options/settings.hpp"
#include "plan/variables.hpp"

namespace distinit::detail {

struct StartRequest {
  OptionSources sources{};
  std::optional<MPI_Comm> comm{};
  Target target = Target::own_process;
  /// This process runs its parent's program, as a data loader's worker does. If the parent is a
  /// rank, it gets a copy of that rank's context.
  bool is_worker = false;
};

/// A process has one job, which `dist_init()` starts.
[[nodiscard]] Job& the_job();

/// All that a rank can find out before it meets the others.
[[nodiscard]] RankFacts collect_facts(const OptionSources& sources, const Environment& environment,
                                      Findings& findings);

/// What every `dist_init` calls.
DISTINIT_NO_DANGLING Context& start_once(const StartRequest& request);

/// Collective: facts, exchange, plan, apply, agree. If any rank fails, all throw the same error.
void start_job(const StartRequest& request, Job& job);

}  // namespace distinit::detail
