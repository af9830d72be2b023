#pragma once

#include <vector>

namespace distinit::detail {

/// What one rank does in one round of the exchange that opens every collective. In round k the
/// aligned groups of 2^k ranks merge in pairs, which is the order of the sum tree.
struct ButterflyRound {
  /// Whom it hears from; -1 if its group has no neighbour.
  int source = -1;
  /// It and `source` swap their groups' values and both combine them. Otherwise, as the upper group
  /// is too small to give it a partner, `source` sends it the combined value.
  bool swaps = false;
  /// Whom it passes the combined value on to.
  std::vector<int> passes_to{};
};

[[nodiscard]] std::vector<ButterflyRound> butterfly_rounds(int ranks, int rank);

}  // namespace distinit::detail
