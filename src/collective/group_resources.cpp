#include "collective/group_resources.hpp"

#include <utility>

#include "transport/mpi.hpp"
#include "transport/tags.hpp"

namespace distinit::detail {

GroupResources::GroupResources() : ranges_(largest_mpi_tag() / tags::range_width) {}

std::optional<int> GroupResources::take_tag_range() {
  const std::scoped_lock lock(mutex_);
  if (std::ssize(taken_) == ranges_) return std::nullopt;
  do {
    last_taken_ = (last_taken_ + 1) % ranges_;
  } while (!taken_.insert(last_taken_).second);
  return last_taken_;
}

void GroupResources::give_back(int tag_range, const Comm& comm) {
  const std::scoped_lock lock(mutex_);
  taken_.erase(tag_range);
  if (comm.handle != MPI_COMM_NULL) dropped_.push_back(comm);
}

void GroupResources::free_dropped() {
  std::unique_lock lock(mutex_);
  std::vector<Comm> dropped = std::exchange(dropped_, {});
  lock.unlock();
  for (Comm& comm : dropped) comm.free();
}

}  // namespace distinit::detail
