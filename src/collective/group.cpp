// Creates groups, by `Group::split` or `subgroup`. Each new group takes a range of tags for
// distinit's messages, and an MPI communicator for the program's own.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <distinit/group.hpp>
#include <distinit/point_to_point.hpp>

#include "collective/allgather.hpp"
#include "collective/job.hpp"
#include "collective/subgroup.hpp"
#include "support/fail.hpp"
#include "support/mix.hpp"
#include "transport/mpi.hpp"

namespace distinit {
namespace detail {
namespace {

/// What each rank tells the others in a split.
struct SplitRequest {
  int color;
  int key;
  int tag_range;
};

/// Owns a group's channel, tag range and communicator. It returns the last two to the job when the
/// group is destroyed, or when its split fails.
struct GroupLease {
  explicit GroupLease(GroupResources& from) : resources(&from), tag_range(from.take_tag_range()) {}
  GroupLease(const GroupLease&) = delete;
  GroupLease& operator=(const GroupLease&) = delete;
  ~GroupLease() {
    if (tag_range) resources->give_back(*tag_range, comm);
  }

  GroupResources* resources;
  std::optional<int> tag_range;
  Comm comm;
  std::optional<Channel> channel;
};

/// Leaks the group after a fault, when MPI may still write to its buffers. It does the same in a
/// forked child, where the group belongs to the parent.
void drop_group(GroupLease* lease) {
  if (!is_child_process() && !buffers_are_kept()) delete lease;
}

constexpr std::string_view too_many_groups = "split: MPI has no room for another group; drop some";

std::string split_problem(const Channel& parent, int color, const GroupLease& lease) {
  if (!parent.comm().is_valid())
    return "split: the group's comm() was freed; leave that to distinit";
  if (color < 0 && color != MPI_UNDEFINED) {
    return fmt::format(
        "split: the color cannot be {}; use a number from 0 up, or MPI_UNDEFINED (None in Python) "
        "to join no group",
        color);
  }
  return std::string(lease.tag_range ? "" : too_many_groups);
}

Members members_after_split(const Channel& parent, std::span<const SplitRequest> requests,
                            std::uint64_t split_id, std::string_view name) {
  const int color = requests[parent.rank()].color;
  std::vector<int> ranks;
  for (int rank = 0; rank < parent.size(); ++rank) {
    if (requests[rank].color == color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return requests[rank].key; });

  Members members{.host_map = parent.host_map().subset(ranks),
                  .rank = static_cast<int>(std::ranges::find(ranks, parent.rank()) - ranks.begin()),
                  // The lowest bit keeps the id from being 0, which means the world.
                  .id = mixed(split_id + color) | 1U,
                  .name = fmt::format("{}/{}", name.empty() ? parent.members().name : name, color),
                  .tag_ranges = {}};
  for (const int rank : ranks) members.tag_ranges.push_back(requests[rank].tag_range);
  return members;
}

/// Allows one split at a time below MPI_THREAD_MULTIPLE. There a split holds the job's lock while
/// it blocks. So two ranks whose threads began two splits in different orders would deadlock.
std::unique_lock<std::mutex> claim_split(Job& job) {
  struct Splitting {
    std::mutex mutex;
  };
  if (allows_concurrent_calls()) return {};
  std::unique_lock claim(job.attachments.get<Splitting>().mutex, std::try_to_lock);
  if (!claim) {
    refuse_call(
        "split was called while another thread is in a split; make one at a time, or start MPI "
        "with MPI_THREAD_MULTIPLE");
  }
  return claim;
}

/// Calls `make`, which is a blocking MPI call without a deadline. That is safe, because every rank
/// is known to have arrived.
std::optional<Comm> new_comm(Job& job, const auto& make) {
  Progress::Lock lock = job.progress->lock();
  // Release the lock if MPI allows it. Another thread may be splitting another group, and the peers
  // may make that split first.
  if (allows_concurrent_calls()) lock.unlock();
  job.group_resources->free_dropped();
  return make();
}

Group group_of(Job& job, const std::shared_ptr<GroupLease>& lease, Members members) {
  Channel& channel =
      lease->channel.emplace(*job.connection, *job.progress, std::move(members), lease->comm);
  return {job, std::shared_ptr<Channel>(lease, &channel), channel.rank(), channel.size()};
}

/// An allgather of one number among `ranks`, made of messages to and from the first of them.
std::vector<int> gather_among(const Group& parent, std::span<const int> ranks, int own,
                              const std::string& name) {
  std::vector<int> all(ranks.size(), own);
  if (parent.rank() != ranks.front()) {
    distinit::send(parent, std::span(&own, 1), ranks.front(), name);
    distinit::receive(parent, all, ranks.front(), name);
    return all;
  }
  for (std::size_t i = 1; i < ranks.size(); ++i)
    distinit::receive(parent, std::span(&all[i], 1), ranks[i], name);
  for (const int rank : ranks.subspan(1)) distinit::send(parent, all, rank, name);
  return all;
}

}  // namespace

Group subgroup(const Group& parent, std::span<const int> ranks, const std::string& name) {
  Job& job = parent.job();
  const Channel& outer = channel_of(parent);
  const auto only_split = claim_split(job);
  job.uses_groups = true;
  const std::shared_ptr<GroupLease> lease(new GroupLease(*job.group_resources), drop_group);

  const std::string label = fmt::format("the start of group {} of {}", name, fmt::join(ranks, ","));
  const std::vector<int> tag_ranges =
      gather_among(parent, ranks, lease->tag_range.value_or(-1), label);
  std::optional<Comm> comm;
  if (std::ranges::min(tag_ranges) >= 0)
    comm = new_comm(job, [&] { return outer.comm().subset(ranks, tag_ranges.front()); });
  if (!comm) fail(ErrorKind::system, "{}", too_many_groups);
  lease->comm = *comm;

  // No other group has the first rank's range while this one lives. The id 0 means the world.
  const std::uint64_t id = hash_of(label, outer.members().id + tag_ranges.front()) | 1U;
  return group_of(job, lease,
                  {.host_map = outer.host_map().subset(ranks),
                   .rank = comm->rank,
                   .id = id,
                   .name = name,
                   .tag_ranges = tag_ranges});
}

}  // namespace detail

Group Group::split(int color, int key, Label label) const {
  using namespace detail;
  Channel& parent = channel_of(*this);
  const Channel::Claim claim = parent.claim("split");
  const auto only_split = claim_split(*job_);
  job_->uses_groups = true;
  const std::shared_ptr<GroupLease> lease(new GroupLease(*job_->group_resources), drop_group);

  const std::string problem = split_problem(parent, color, *lease);
  SplitRequest own{color, key, lease->tag_range.value_or(0)};
  std::vector<SplitRequest> requests;
  allgather_as(*this, {.kind = "split", .label = label, .failure = problem},
               values_of(std::span(&own, 1)), result_in(requests), Mode::blocking)
      .wait();

  const std::optional<Comm> comm = new_comm(*job_, [&] { return parent.comm().split(color, key); });
  if (comm) lease->comm = *comm;
  parent.agree({.kind = "split",
                .label = label,
                .failure = comm ? "" : too_many_groups,
                .failure_kind = ErrorKind::system});
  if (color == MPI_UNDEFINED) return {};

  const std::uint64_t split_id = mixed(parent.members().id + parent.sequence());
  return group_of(*job_, lease, members_after_split(parent, requests, split_id, label.name()));
}

MPI_Comm Group::comm() const noexcept {
  const bool is_valid =
      channel_ && !channel_->progress().is_closed() && channel_->comm().is_valid();
  return is_valid ? channel_->comm().handle : MPI_COMM_NULL;
}

detail::Job& Group::job() const {
  if (job_ == nullptr) {
    detail::fail_input(
        "this rank is no member of the group, since it passed MPI_UNDEFINED to split() or the "
        "Group was never set; test the group with if (group) first");
  }
  return *job_;
}

}  // namespace distinit
