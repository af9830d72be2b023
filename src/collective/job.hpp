#pragma once

#include <distinit/context.hpp>
#include <functional>
#include <optional>
#include <vector>

#include "collective/channel.hpp"
#include "plan/plan.hpp"
#include "support/fork.hpp"
#include "transport/connection.hpp"

namespace distinit::detail {

/// Where a rank stands in its job.
struct RankNumbers {
  int rank = 0, size = 1;
  int local_rank = 0, local_size = 1;
  int node_rank = 0, node_count = 1;
  int cross_rank = 0, cross_size = 1;
};

/// The state behind the one `Context` of a process.
struct Job {
  /// It outlives a start-up that fails, so that the ranks can try again or end together. A
  /// worker process has none.
  std::optional<Connection> connection;
  bool started_mpi = false;

  RankNumbers ranks;
  RankFacts facts;
  Options options;
  RankPlan plan;
  /// How long MPI_Init took, if we called it.
  Seconds mpi_init_time{};

  std::vector<std::function<void(bool)>> teardown_steps;
};

[[nodiscard]] Job& the_job();

[[nodiscard]] inline Channel& channel_of(const Context& dist) {
  if (!dist.job().connection) refuse_in_child("a collective");
  return dist.job().connection->channel();
}

/// Has `step` run when the job ends, last added first, while MPI still works. With `together`, all
/// ranks run it and it may make collective calls; without, the job has failed and it must not.
void at_teardown(const Context& dist, std::function<void(bool together)> step);

/// At exit, runs those steps before the exit handlers of the libraries that have started so far.
void tear_down_before_libraries();

}  // namespace distinit::detail
