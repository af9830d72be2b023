#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "transport/comm.hpp"

namespace distinit::detail {

/// Hands out this rank's ranges of MPI tags to its groups, and frees the communicators of groups
/// that have been destroyed. It is safe from several threads.
class GroupResources {
 public:
  GroupResources();

  /// Returns nothing if all ranges are taken. A range is reused as late as possible, so that a
  /// stray message for a destroyed group does not reach a new one.
  [[nodiscard]] std::optional<int> take_tag_range();

  /// Does not call MPI, since a group may be destroyed on any thread, or after MPI has ended.
  /// `free_dropped` frees the communicator later.
  void give_back(int tag_range, const Comm& comm);
  void free_dropped();

 private:
  std::mutex mutex_;
  int ranges_;
  int last_taken_ = 0;
  /// Range 0 belongs to the world group.
  std::set<int> taken_{0};
  std::vector<Comm> dropped_;
};

}  // namespace distinit::detail
