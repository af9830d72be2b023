#pragma once

#include <cstdint>
#include <span>

#include "reduce/schedule.hpp"

namespace distinit::detail {

/// How much a rank sends and receives in one sum, as multiples of the buffer's size. Tests and
/// benchmarks use it to judge a schedule without running it.
struct Traffic {
  double sent = 0;
  double received = 0;
};

/// Counts the partial sums and the returning totals, for each peer for which `is_counted(peer)` is
/// true.
[[nodiscard]] Traffic traffic_of(std::span<const Stage> stages, const auto& is_counted) {
  const auto share_of_buffer = [&](const Transfer& transfer) {
    const std::uint64_t part =
        is_counted(transfer.peer) ? transfer.part.to - transfer.part.from : 0;
    return static_cast<double>(part) / Part::whole;
  };
  Traffic traffic;
  for (const Stage& stage : stages) {
    const int totals = stage.is_swap ? 0 : 1;
    for (const Transfer& to : stage.sends) {
      traffic.sent += share_of_buffer(to) * to.input_count;
      traffic.received += share_of_buffer(to) * totals;
    }
    for (const Transfer& from : stage.receives) {
      traffic.received += share_of_buffer(from) * from.input_count;
      traffic.sent += share_of_buffer(from) * totals;
    }
  }
  return traffic;
}

}  // namespace distinit::detail
