#pragma once

#include <algorithm>
#include <span>
#include <vector>

namespace distinit::detail {

/// Consecutive ranks of a group that share memory, from `first` up to but not including `last`. For
/// each rank outside the run, one member acts as the proxy that communicates with it. So data
/// crosses the network once for each run, and not once for each rank.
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

/// Divides a group into runs, given the host of each rank. Without `shares_memory`, each rank is a
/// run of its own. All ranks must pass the same value for it.
[[nodiscard]] inline std::vector<HostRun> host_runs(std::span<const int> host_of,
                                                    bool shares_memory) {
  std::vector<HostRun> runs;
  for (int rank = 0; rank < std::ssize(host_of); ++rank) {
    if (rank == 0 || !shares_memory || host_of[rank] != host_of[rank - 1])
      runs.push_back({rank, rank});
    ++runs.back().last;
  }
  return runs;
}

[[nodiscard]] inline HostRun run_of(int rank, std::span<const HostRun> runs) {
  return *std::ranges::upper_bound(runs, rank, {}, &HostRun::last);
}

}  // namespace distinit::detail
