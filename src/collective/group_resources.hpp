#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "transport/comm.hpp"

namespace distinit::detail {

/// What a rank's groups take from MPI. Safe from several threads.
class GroupResources {
 public:
  GroupResources();

  /// Nothing if all are taken. A range is reused as late as possible, so that a stray message to a
  /// group that was dropped finds no other.
  [[nodiscard]] std::optional<int> take_tag_range();

  /// Does not call MPI, since a group may be dropped on any thread, and after MPI has ended.
  void give_back(int tag_range, const Comm& comm);
  void free_dropped();

 private:
  std::mutex mutex_;
  int ranges_;
  int last_taken_ = 0;
  /// The first is the world's.
  std::set<int> taken_{0};
  std::vector<Comm> dropped_;
};

}  // namespace distinit::detail
