#pragma once

#include <atomic>
#include <distinit/context.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "collective/channel.hpp"
#include "collective/group_resources.hpp"
#include "collective/progress.hpp"
#include "plan/plan.hpp"
#include "support/attachments.hpp"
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

/// The state behind the one `Context` of a process. `dist_init()` fills it in.
struct Job {
  /// Collective over `parent`. Makes the connection, and the groups that every job has.
  DISTINIT_HIDDEN void connect(MPI_Comm parent);

  /// This rank's exit. Returns whether all ranks are ending, so that MPI can be finalized; if not,
  /// the reason is logged.
  [[nodiscard]] bool leave(const ExitInfo& exit) noexcept;

  /// These outlive a start-up that fails, so that the ranks can try again or end together. A worker
  /// process has none of them.
  std::optional<Connection> connection;
  std::optional<Progress> progress;
  std::optional<GroupResources> group_resources;
  std::shared_ptr<Channel> world, local, cross;
  bool started_mpi = false;

  RankNumbers ranks;
  RankFacts facts;
  Options options;
  RankPlan plan;
  /// How long MPI_Init took, if we called it.
  Seconds mpi_init_time{};

  /// The program has other groups than the world, or sends messages, so the other ranks' next call
  /// may not be one of the world's.
  std::atomic<bool> uses_groups = false;
  Attachments attachments;

  /// They run when the job ends, last added first, while MPI still works. With `together`, all
  /// ranks run a step and it may make collective calls; without, the job has failed and it must
  /// not.
  std::vector<std::function<void(bool together)>> teardown_steps;
  /// For those steps: the ranks end together, but not all of them cleanly.
  bool has_ended_in_failure = false;
  /// One of those steps has thrown, so this process must not exit with 0.
  bool has_teardown_failed = false;
  /// At exit, runs them before the exit handlers of the libraries that have started so far.
  void (*tear_down_before_libraries)() = nullptr;
};

}  // namespace distinit::detail
