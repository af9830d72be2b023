// Bipartite matching by augmenting paths, by which the planners assign GPUs and cores to ranks.

#include "plan/matching.hpp"

namespace distinit::detail {
namespace {

constexpr int nobody = -1;

/// Finds one more item for `claim`. It takes a free item, or else one whose owner can move to
/// another.
bool take_one_more(std::span<const Claim> claims, int claim, std::vector<int>& owner,
                   std::vector<bool>& visited) {
  for (const int item : claims[claim].choices) {
    if (owner[item] != nobody) continue;
    owner[item] = claim;
    return true;
  }
  for (const int item : claims[claim].choices) {
    if (owner[item] == claim || visited[item]) continue;
    visited[item] = true;
    if (take_one_more(claims, owner[item], owner, visited)) {
      owner[item] = claim;
      return true;
    }
  }
  return false;
}

}  // namespace

std::vector<std::vector<int>> match_claims(std::span<const Claim> claims, int items) {
  std::vector<int> owner(items, nobody);
  for (int claim = 0; claim < std::ssize(claims); ++claim) {
    std::vector<int> attempt = owner;
    bool satisfied = true;
    for (int taken = 0; satisfied && taken < claims[claim].count; ++taken) {
      std::vector<bool> visited(items);
      satisfied = take_one_more(claims, claim, attempt, visited);
    }
    if (satisfied) owner = std::move(attempt);
  }

  std::vector<std::vector<int>> given(claims.size());
  for (int claim = 0; claim < std::ssize(claims); ++claim) {
    for (const int item : claims[claim].choices) {
      if (owner[item] == claim) given[claim].push_back(item);
    }
  }
  return given;
}

}  // namespace distinit::detail
