#pragma once

#include <vector>

namespace distinit::detail {

/// What one rank does in one round of the butterfly exchange that opens every collective. In round
/// k, aligned blocks of 2^k ranks merge in pairs, which is the order of the sum tree. After the
/// last round, every rank has the combined value of all ranks.
struct ButterflyRound {
  /// The rank from which this one receives, or -1 if its block has no neighbour in this round.
  int source = -1;
  /// If true, this rank and `source` exchange their blocks' values, and both combine them. If
  /// false, the upper block is too small to give this rank a partner, and `source` sends the
  /// combined value.
  bool swaps = false;
  /// The ranks without a partner to which this rank then sends the combined value.
  std::vector<int> passes_to{};
};

[[nodiscard]] std::vector<ButterflyRound> butterfly_rounds(int ranks, int rank);

}  // namespace distinit::detail
