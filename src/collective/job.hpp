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

/// A rank's numbers in the job, on its host, and across hosts. `Context` documents them.
struct RankNumbers {
  int rank = 0, size = 1;
  int local_rank = 0, local_size = 1;
  int node_rank = 0, node_count = 1;
  int cross_rank = 0, cross_size = 1;
};

/// All that distinit knows in one process, and the state behind its `Context`. `dist_init()` calls
/// `connect`, and then fills in the facts, the options and the plan. Higher layers keep their own
/// state in `attachments`. When the process exits, `leave` ends the job together with the other
/// ranks.
struct Job {
  /// Collective over `parent`. Makes the connection, and the groups that every job has.
  DISTINIT_HIDDEN void connect(MPI_Comm parent);

  /// Ends this rank's part in the job. Returns whether all ranks are exiting, so that MPI can be
  /// finalized. If they are not, the reason has been logged.
  [[nodiscard]] bool leave(const ExitInfo& exit) noexcept;

  /// These remain after a failed start-up, so that the ranks can try again or exit together. In a
  /// worker process, such as a data loader's, they are empty.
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

  /// Set once the program uses a group other than the world, or point-to-point messages. From then
  /// on, the other ranks' next call may not be a collective of the world.
  std::atomic<bool> uses_groups = false;
  Attachments attachments;

  /// These run in reverse order when the job ends, while MPI still works. If `together` is true,
  /// all ranks run the step, and it may make collective calls. Otherwise the job has failed, and
  /// the step must not communicate.
  std::vector<std::function<void(bool together)>> teardown_steps;
  /// The teardown steps can read this: the ranks exit together, but not all of them cleanly.
  bool has_ended_in_failure = false;
  /// A teardown step has thrown, so this process must not exit with status 0.
  bool has_teardown_failed = false;
  /// Call this after starting a library that a teardown step needs, such as CUDA. The steps then
  /// run before that library's exit handlers.
  void (*tear_down_before_libraries)() = nullptr;
};

}  // namespace distinit::detail
