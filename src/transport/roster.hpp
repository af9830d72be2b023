#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace distinit::detail {

/// Where each rank of a group runs, and how messages name them: by their ranks in the job.
struct Roster {
  std::vector<int> host_of;             ///< By rank.
  std::vector<std::string> host_names;  ///< By host. Names may repeat.
  std::vector<int> job_ranks{};         ///< By rank. Empty for the whole job.

  [[nodiscard]] int size() const { return static_cast<int>(host_of.size()); }
  [[nodiscard]] int job_rank(int rank) const { return job_ranks.empty() ? rank : job_ranks[rank]; }

  /// The ranks that share a host with `rank`, ascending.
  [[nodiscard]] std::vector<int> on_host_of(int rank) const;

  /// Of a group whose ranks are these, in this order.
  [[nodiscard]] Roster subset(std::span<const int> ranks) const;

  /// Ranks as "rank 3 (node1)" or "ranks 0-2,5 (node0, node2)".
  [[nodiscard]] std::string describe(std::span<const int> ranks) const;

  /// One line "ranks ... (...): message" for each different message; `by_rank` may hold empty
  /// ones, which are left out. The rarest come first.
  [[nodiscard]] std::string fold(std::span<const std::string> by_rank) const;
};

}  // namespace distinit::detail
