#include "watch/stragglers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/options.hpp>
#include <vector>

namespace distinit::detail {
namespace {

/// A short period says less, since any busy host slows a rank now and then.
double least_loss_in(Clock::duration period) {
  return period < std::chrono::minutes(1) ? 0.25 : 0.1;
}

/// What `usual` has lost to `rank`, beyond what their shares of the work explain.
Clock::duration loss_to(const Waits& rank, const Waits& usual) {
  const Clock::duration busy = std::max(rank.period - rank.waited, Clock::duration::zero());
  const Clock::duration expected =
      rank.share > usual.share ? busy / rank.share * (rank.share - usual.share) : Clock::duration();
  return usual.waited_regularly - rank.waited_regularly - expected;
}

}  // namespace

std::optional<std::string> Stragglers::judge(std::span<const Waits> by_rank, const Roster& roster) {
  std::vector<Waits> sorted(by_rank.begin(), by_rank.end());
  std::ranges::sort(sorted, {}, &Waits::waited_regularly);
  const Waits& usual = sorted[sorted.size() / 2];
  const auto earlier = std::exchange(suspects_, {});
  const Seconds both_periods = usual.period + std::exchange(last_period_, usual.period);

  std::vector<int> ranks;
  Seconds lost{};
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    const Clock::duration loss = loss_to(by_rank[rank], usual);
    if (loss <= least_loss_in(usual.period) * usual.period) continue;
    suspects_[rank] = loss;
    if (!earlier.contains(rank) || !named_.insert(rank).second) continue;
    ranks.push_back(rank);
    lost = std::max<Seconds>(lost, loss + earlier.at(rank));
  }
  if (ranks.empty()) return std::nullopt;
  return fmt::format(
      "{} {} the others waiting step after step: they have lost {:.0f} s or more of the last "
      "{:.0f} "
      "s. Look for uneven batches, slow data, a throttled GPU, or other work on the host",
      roster.describe(ranks), ranks.size() == 1 ? "keeps" : "keep", lost.count(),
      both_periods.count());
}

}  // namespace distinit::detail
