#include "collective/job.hpp"

#include <fmt/format.h>

#include "collective/micro_batch.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

/// The ranks that have the place `local_rank` on their hosts.
std::vector<int> cross_ranks(const Roster& roster, int local_rank) {
  std::vector<int> seen(roster.host_names.size());
  std::vector<int> ranks;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (seen[roster.host_of[rank]]++ == local_rank) ranks.push_back(rank);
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

/// The fault wakes that thread, which the program may be about to join, and the other ranks.
void end_despite_other_thread(Progress& progress, const ExitInfo& exit) noexcept {
  try {
    progress.abandon(ErrorKind::rank_left,
                     fmt::format("{} while another thread was in a collective{}{}", exit.reason,
                                 exit.error.empty() ? "" : ": ", exit.error));
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has been logged.
  }
}

/// Returns whether all ranks have come.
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
    return std::make_shared<Channel>(made, *progress, std::move(members), comm,
                                     DISTINIT_VERSION_NUMBER);
  };
  const auto part_of_world = [&](const std::string& name, const std::vector<int>& ranks_in_world,
                                 const Comm& comm) {
    // Every rank takes these ranges first, so all get the same.
    return channel_for({.roster = made.roster().subset(ranks_in_world),
                        .id = hash_of(name),
                        .name = name,
                        .tag_ranges = {*group_resources->take_tag_range()}},
                       comm);
  };
  world = channel_for({.roster = made.roster()}, made.world());
  local = part_of_world(fmt::format("local/{}", made.node_rank()),
                        made.roster().on_host_of(made.world().rank), made.local());
  cross = part_of_world(fmt::format("cross/{}", made.local().rank),
                        cross_ranks(made.roster(), made.local().rank), made.cross());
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
