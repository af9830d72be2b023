// Refuses to seed a step twice. A micro-batch's random numbers follow from its step number, so a
// repeated number would repeat the dropout masks without any sign.

#include "step/used_draws.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/detail/strict.hpp>
#include <mutex>
#include <set>

#include "collective/job.hpp"

namespace distinit::detail {
namespace {

/// The step that this rank seeded last, and which of its micro-batches were seeded. There is one
/// for each job, which all step drivers and `seed_leaf` share.
class LatestSeeding {
 public:
  static LatestSeeding& of(const Group& group) {
    return group.job().attachments.get<LatestSeeding>();
  }

  /// Whether a micro-batch from `first` up to `end` has been seeded.
  [[nodiscard]] bool has(const DrawPosition& draws, int first, int end) {
    const std::scoped_lock lock(mutex_);
    const auto next = seeded_singly_.lower_bound(first);
    return is_at(draws) && (first < seeded_below_ || (next != seeded_singly_.end() && *next < end));
  }

  void add_step(const DrawPosition& draws, int micro_batches) {
    const std::scoped_lock lock(mutex_);
    move_to(draws);
    seeded_below_ = std::max(seeded_below_, micro_batches);
  }

  void add_micro_batch(const DrawPosition& draws, int micro_batch) {
    const std::scoped_lock lock(mutex_);
    move_to(draws);
    seeded_singly_.insert(micro_batch);
  }

 private:
  [[nodiscard]] bool is_at(const DrawPosition& draws) const {
    return draws.index == draws_.index && draws.sequence == draws_.sequence;
  }

  void move_to(const DrawPosition& draws) {
    if (is_at(draws)) return;
    draws_ = draws;
    seeded_below_ = 0;
    seeded_singly_.clear();
  }

  std::mutex mutex_;
  DrawPosition draws_;
  /// A micro-batch has been seeded if it is below this number, or in the set.
  int seeded_below_ = 0;
  std::set<int> seeded_singly_;
};

void refuse_repeated_draws(const Group& group, std::int64_t step) {
  refuse_if_strict(
      group, "repeated draws",
      fmt::format("step {} is seeded a second time, so it would repeat its random draws, such as "
                  "dropout masks. Count steps through all epochs, and give each pass of a step its "
                  "own stream=. To repeat the draws on purpose, pass stream=\"\"",
                  step));
}

}  // namespace

void UsedDraws::require_unused(const DrawPosition& draws, std::int64_t step) const {
  bool is_used = LatestSeeding::of(group_).has(draws, /*first=*/0, micro_batches_);
  if (const auto ranges = used_ranges_.find(draws.sequence); ranges != used_ranges_.end()) {
    const auto after = ranges->second.upper_bound(draws.index);
    is_used |= after != ranges->second.begin() && std::prev(after)->second >= draws.index;
  }
  if (is_used) refuse_repeated_draws(group_, step);
}

void UsedDraws::note(const DrawPosition& draws) {
  LatestSeeding::of(group_).add_step(draws, micro_batches_);
  auto& ranges = used_ranges_[draws.sequence];
  const auto after = ranges.upper_bound(draws.index);
  if (after != ranges.begin() && std::prev(after)->second >= draws.index - 1) {
    std::prev(after)->second = std::max(std::prev(after)->second, draws.index);
  } else {
    ranges[draws.index] = draws.index;
  }
}

void note_seeding(const Group& group, std::int64_t step, int micro_batch) {
  const DrawPosition draws{.index = step};
  LatestSeeding& latest = LatestSeeding::of(group);
  if (latest.has(draws, micro_batch, micro_batch + 1)) refuse_repeated_draws(group, step);
  latest.add_micro_batch(draws, micro_batch);
}

}  // namespace distinit::detail
