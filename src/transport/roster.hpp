#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace distinit::detail {

/// Where each rank of the job runs, and how messages name ranks.
struct Roster {
  std::vector<int> host_of;             ///< By rank.
  std::vector<std::string> host_names;  ///< By host. Names may repeat.

  /// Ascending ranks as "rank 3 (node1)" or "ranks 0-2,5 (node0, node2)".
  [[nodiscard]] std::string describe(std::span<const int> ranks) const;

  /// One line "ranks ... (...): message" for each different message; `by_rank` may hold empty
  /// ones, which are left out. The rarest come first.
  [[nodiscard]] std::string fold(std::span<const std::string> by_rank) const;
};

}  // namespace distinit::detail
