#pragma once

#include <mpi.h>

#include <optional>

#include "options/settings.hpp"
#include "plan/variables.hpp"
#include "runtime/job.hpp"

namespace distinit::detail {

struct StartRequest {
  OptionSources sources{};
  std::optional<MPI_Comm> comm{};
  Audience audience = Audience::own_process;
};

/// What every `dist_init` calls.
Context& start_once(const StartRequest& request);

/// Collective: facts, exchange, plan, apply, agree. If any rank fails, all throw the same error.
void start_job(const StartRequest& request, Job& job);

}  // namespace distinit::detail
