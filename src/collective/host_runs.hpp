#pragma once

#include <vector>

#include "transport/host_memory.hpp"
#include "transport/roster.hpp"

namespace distinit::detail {

/// Consecutive ranks of a group that share memory. Data crosses the network once for each run,
/// rather than once for each rank: within a run, one member stands in for each outside rank.
struct HostRun {
  int first = 0;
  int last = 0;

  [[nodiscard]] int size() const { return last - first; }
  [[nodiscard]] bool contains(int rank) const { return rank >= first && rank < last; }
  /// The member that sends or receives for `rank`.
  [[nodiscard]] int proxy_of(int rank) const {
    return contains(rank) ? rank : first + rank % size();
  }
};

class HostRuns {
 public:
  /// Without `shares_memory`, which all ranks must agree on, each rank is a run of its own.
  HostRuns(const Roster& roster, int rank, bool shares_memory) {
    for (int other = 0; other < roster.size(); ++other) {
      if (other == 0 || !shares_memory || roster.host_of[other] != roster.host_of[other - 1])
        all_.push_back({other, other});
      ++all_.back().last;
      if (other == rank) own_ = all_.size() - 1;
    }
  }

  [[nodiscard]] const std::vector<HostRun>& all() const { return all_; }
  [[nodiscard]] const HostRun& own() const { return all_[own_]; }

  /// Whether all of this rank's run have published their outboxes.
  [[nodiscard]] bool all_have_published(const HostMemory& memory) const {
    for (int member = own().first; member < own().last; ++member) {
      if (!memory.has_published(member)) return false;
    }
    return true;
  }

 private:
  std::vector<HostRun> all_;
  std::size_t own_ = 0;
};

}  // namespace distinit::detail
