#pragma once

#include <algorithm>
#include <span>
#include <vector>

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

/// The runs of ranks that are on these hosts. Without `shares_memory`, which all ranks must agree
/// on, each rank is a run of its own.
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
