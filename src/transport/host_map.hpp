#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace distinit::detail {

/// Says on which host each rank of a group runs, and which rank of the job it is. Algorithms use it
/// to find ranks that share a host. Messages use it to name ranks, always by their rank in the job.
/// All arguments are ranks of the group.
struct HostMap {
  /// For each rank, its index into `host_names`.
  std::vector<int> host_of;
  /// Two hosts may have the same name.
  std::vector<std::string> host_names;
  /// For each rank, its rank in the job. It is empty if the group is the whole job.
  std::vector<int> job_ranks{};

  [[nodiscard]] int size() const { return static_cast<int>(host_of.size()); }
  [[nodiscard]] int job_rank(int rank) const { return job_ranks.empty() ? rank : job_ranks[rank]; }

  /// The ranks that share a host with `rank`, ascending.
  [[nodiscard]] std::vector<int> on_host_of(int rank) const;

  /// The map of a group that consists of `ranks`, in this order.
  [[nodiscard]] HostMap subset(std::span<const int> ranks) const;

  /// Ranks as "rank 3 (node1)" or "ranks 0-2,5 (node0, node2)".
  [[nodiscard]] std::string describe(std::span<const int> ranks) const;

  /// Merges the ranks' messages into one line, "ranks ... (hosts): message", for each distinct
  /// message. The rarest message comes first, and empty ones are left out.
  [[nodiscard]] std::string fold(std::span<const std::string> by_rank) const;
};

}  // namespace distinit::detail
