#include "collective/butterfly.hpp"

#include <algorithm>

namespace distinit::detail {

std::vector<ButterflyRound> butterfly_rounds(int ranks, int rank) {
  std::vector<ButterflyRound> rounds;
  for (int width = 1; width < ranks; width *= 2) {
    ButterflyRound& round = rounds.emplace_back();
    const int index = rank % (2 * width);
    const int upper_size = std::min(width, ranks - (rank - index) - width);
    if (upper_size <= 0) continue;

    round.swaps = index >= width || index < upper_size;
    if (round.swaps) round.source = rank ^ width;
    // The number of lower ranks that know the result doubles until all do.
    for (int informed = upper_size; index < width && informed < width; informed *= 2) {
      if (index >= informed && index < 2 * informed) round.source = rank - informed;
      if (index < informed && index + informed < width) round.passes_to.push_back(rank + informed);
    }
  }
  return rounds;
}

}  // namespace distinit::detail
