#pragma once

#include <span>
#include <vector>

namespace distinit::detail {

struct Claim {
  /// The items that it may have, best first. Items are numbered from 0.
  std::vector<int> choices;
  int count = 1;
};

/// Gives each claim `count` items of its own, or none. Earlier claims come first and take their
/// first free choices, but switch to another choice if that lets a later claim be satisfied. Each
/// result is in the order of its choices.
[[nodiscard]] std::vector<std::vector<int>> match_claims(std::span<const Claim> claims, int items);

}  // namespace distinit::detail
