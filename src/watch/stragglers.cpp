// Finds the ranks that keep the others waiting. Such a rank waits less in collectives than the
// median rank does, in two consecutive periods.

#include "watch/stragglers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/options.hpp>
#include <vector>

namespace distinit::detail {
namespace {

/// The share of a period that must be lost before a rank is suspect. It is higher for a short
/// period, since any busy host slows a rank now and then.
double least_loss_in(Clock::duration period) {
  return period < std::chrono::minutes(1) ? 0.25 : 0.1;
}

/// Returns the time that the `median` rank has lost to `rank`, beyond what `rank`'s extra
/// micro-batches explain.
Clock::duration loss_to(const Waits& rank, const Waits& median) {
  const Clock::duration busy = std::max(rank.period - rank.waited, Clock::duration::zero());
  const Clock::duration expected = rank.share > median.share
                                       ? busy / rank.share * (rank.share - median.share)
                                       : Clock::duration();
  return median.waited_regularly - rank.waited_regularly - expected;
}

}  // namespace

std::optional<std::string> StragglerDetector::add_period(std::span<const Waits> by_rank,
                                                         const HostMap& host_map) {
  std::vector<Waits> sorted(by_rank.begin(), by_rank.end());
  std::ranges::sort(sorted, {}, &Waits::waited_regularly);
  const Waits& median = sorted[sorted.size() / 2];
  const auto earlier = std::exchange(suspects_, {});
  const Seconds both_periods = median.period + std::exchange(last_period_, median.period);

  std::vector<int> ranks;
  Seconds lost{};
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    const Clock::duration loss = loss_to(by_rank[rank], median);
    if (loss <= least_loss_in(median.period) * median.period) continue;
    suspects_[rank] = loss;
    if (!earlier.contains(rank) || !reported_.insert(rank).second) continue;
    ranks.push_back(rank);
    lost = std::max<Seconds>(lost, loss + earlier.at(rank));
  }
  if (ranks.empty()) return std::nullopt;
  return fmt::format(
      "{} {} the others waiting step after step: they have lost {:.0f} s or more of the last "
      "{:.0f} "
      "s. Look for uneven batches, slow data, a throttled GPU, or other work on the host",
      host_map.describe(ranks), ranks.size() == 1 ? "keeps" : "keep", lost.count(),
      both_periods.count());
}

}  // namespace distinit::detail
