#include "collective/job.hpp"

#include <fmt/format.h>

#include "collective/micro_batch.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

/// The ranks whose local rank is `local_rank`.
std::vector<int> cross_ranks(const HostMap& host_map, int local_rank) {
  std::vector<int> seen(host_map.host_names.size());
  std::vector<int> ranks;
  for (int rank = 0; rank < host_map.size(); ++rank) {
    if (seen[host_map.host_of[rank]]++ == local_rank) ranks.push_back(rank);
  }
  return ranks;
}

void run_teardown_steps(Job& job, bool together) {
  for (auto& steps = job.teardown_steps; !steps.empty(); steps.pop_back()) {
    try {
      steps.back()(together && !job.progress->has_failed());
    } catch (const std::exception& error) {
      job.has_teardown_failed = true;
      const auto* const shared = dynamic_cast<const SharedError*>(&error);
      if (shared == nullptr || shared->is_reporter()) log_verbatim(LogLevel::error, error.what());
    }
  }
}

/// Fails the job, because this rank exits while another of its threads is in a collective. The
/// fault wakes that thread, which the program may be about to join. It also reaches the other
/// ranks.
void end_despite_other_thread(Progress& progress, const ExitInfo& exit) noexcept {
  try {
    progress.abandon(ErrorKind::rank_left,
                     fmt::format("{} while another thread was in a collective{}{}", exit.reason,
                                 exit.error.empty() ? "" : ": ", exit.error));
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has been logged.
  }
}

/// Finishes the pending operations, and makes the world's last collective. Returns whether all
/// ranks have arrived there.
bool meet_for_last_time(Job& job, const ExitInfo& exit) noexcept {
  try {
    if (job.progress->has_failed()) return false;
    job.progress->finish_pending(exit);
    job.has_ended_in_failure = !job.world->meet_to_leave(exit);
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

void Job::connect(MPI_Comm parent) {
  const Connection& made = connection.emplace(parent);
  progress.emplace(made);
  group_resources.emplace();
  const auto channel_for = [&](Members members, const Comm& comm) {
    members.rank = comm.rank;
    return std::make_shared<Channel>(made, *progress, std::move(members), comm);
  };
  const auto part_of_world = [&](const std::string& name, const std::vector<int>& ranks_in_world,
                                 const Comm& comm) {
    // These are the first ranges that any rank takes, so all ranks get the same ones.
    return channel_for({.host_map = made.host_map().subset(ranks_in_world),
                        .id = hash_of(name),
                        .name = name,
                        .tag_ranges = {*group_resources->take_tag_range()}},
                       comm);
  };
  world = channel_for({.host_map = made.host_map()}, made.world());
  local = part_of_world(fmt::format("local/{}", made.node_rank()),
                        made.host_map().on_host_of(made.world().rank), made.local());
  cross = part_of_world(fmt::format("cross/{}", made.local().rank),
                        cross_ranks(made.host_map(), made.local().rank), made.cross());
}

bool Job::leave(const ExitInfo& exit) noexcept {
  leave_micro_batch();
  const Channel::Claim claim = world->try_claim();
  if (!claim || !progress->begin_exit()) {
    end_despite_other_thread(*progress, exit);
    return false;
  }
  const bool has_met = meet_for_last_time(*this, exit);
  progress->end_last_meeting();
  progress->announce_interruption(exit);
  run_teardown_steps(*this, has_met);
  if (!progress->close(exit, has_met)) return false;
  group_resources->free_dropped();
  connection->close();
  return true;
}

}  // namespace distinit::detail
