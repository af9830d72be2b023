#pragma once

#include <span>
#include <vector>

// Bipartite matching, by which the planners assign GPUs and cores to ranks.

namespace distinit::detail {

/// One rank's request for `count` items, such as GPUs.
struct Claim {
  /// The acceptable items, best first. Items are numbered from 0.
  std::vector<int> choices;
  int count = 1;
};

/// Gives each claim `count` items of its own, or none. Earlier claims have priority and take their
/// first free choices. They switch to another choice if that lets a later claim be satisfied.
/// Returns each claim's items, in the order of its choices.
[[nodiscard]] std::vector<std::vector<int>> match_claims(std::span<const Claim> claims, int items);

}  // namespace distinit::detail
