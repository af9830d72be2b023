#include "reduce/schedule.hpp"

#include <algorithm>
#include <numeric>

#include "collective/host_runs.hpp"

namespace distinit::detail {
namespace {

/// Up to this many groups merge in one stage. More groups first merge in sets, to save messages.
constexpr int widest_merge = 32;

/// Where each group of consecutive ranks starts, and at the end the number of ranks.
using Bounds = std::vector<int>;

Part nth_part(int index, int count) {
  return {Part::whole * index / count, Part::whole * (index + 1) / count};
}

/// Which of `count` equal parts holds `position`.
int part_at(std::uint64_t position, int count) {
  const auto index = static_cast<int>(position * count / Part::whole);
  return nth_part(index, count).to <= position ? index + 1 : index;
}

Bounds bounds_of(std::span<const HostRun> runs) {
  Bounds bounds{0};
  for (const HostRun& run : runs) bounds.push_back(run.last);
  return bounds;
}

/// Builds a schedule stage by stage. It tracks the current groups of ranks, and which rank of each
/// group holds which part of the piece.
class Merger {
 public:
  Merger(int leaves, int ranks)
      : leaves_(leaves), ranks_(ranks), bounds_(ranks + 1), holders_(ranks) {
    std::iota(bounds_.begin(), bounds_.end(), 0);
    std::iota(holders_.begin(), holders_.end(), 0);
  }

  [[nodiscard]] int groups() const { return static_cast<int>(bounds_.size()) - 1; }

  /// The groups after the next stage. That is a single group, unless merging in sets costs no extra
  /// bytes, which needs equally large groups and sets that each make up one subtree.
  [[nodiscard]] Bounds next_bounds() const {
    // `n & -n` is the largest power of two that divides n.
    const int groups_per_set = std::min(groups() & -groups(), widest_merge);
    if (groups() <= widest_merge || groups_per_set == 1) return {0, ranks_};
    for (int group = 0; group <= groups(); ++group) {
      if (bounds_[group] != std::int64_t{group} * bounds_[1]) return {0, ranks_};
    }
    Bounds merged{0};
    for (int group = groups_per_set; group <= groups(); group += groups_per_set) {
      if (partials_of(merged.back(), bounds_[group]).size() > 1) return {0, ranks_};
      merged.push_back(bounds_[group]);
    }
    return merged;
  }

  /// Merges the groups into those of `merged`, and returns what `rank` does for that.
  Stage merge(Bounds merged, int rank) {
    std::vector<int> owners(ranks_);
    for (std::size_t group = 0; group + 1 < merged.size(); ++group) {
      assign_parts(merged[group], merged[group + 1], owners);
    }
    const auto after = std::ranges::upper_bound(merged, rank);
    Stage stage = stage_of(rank, *(after - 1), *after, owners);
    bounds_ = std::move(merged);
    holders_ = std::move(owners);
    return stage;
  }

  [[nodiscard]] bool can_swap() const {
    return groups() == 2 && 2 * bounds_[1] == ranks_ && partials_of(0, bounds_[1]).size() == 1 &&
           partials_of(bounds_[1], ranks_).size() == 1;
  }

  /// What `rank` does to merge the last two groups by a swap.
  [[nodiscard]] Stage swap(int rank) const {
    const int half = bounds_[1];
    const auto place = static_cast<int>(std::ranges::find(holders_, rank) - holders_.begin());
    Stage stage;
    stage.is_swap = true;
    stage.held = stage.owned = nth_part(place % half, half);
    for (const int group : {0, 1}) {
      const int peer = holders_[group * half + place % half];
      stage.inputs.push_back(partials_of(bounds_[group], bounds_[group + 1]).front());
      stage.sends.push_back(
          {.peer = peer, .part = stage.held, .first_input = place / half, .input_count = 1});
      stage.receives.push_back(
          {.peer = peer, .part = stage.held, .first_input = group, .input_count = 1});
    }
    stage.additions = additions_of(stage.inputs, leaves_);
    return stage;
  }

 private:
  [[nodiscard]] std::vector<LeafSpan> partials_of(int first_rank, int last_rank) const {
    return subtrees_of(owned_leaves(leaves_, ranks_, first_rank, last_rank), leaves_);
  }

  /// Assigns the parts of a merged group to its ranks, in the order of the middles of their old
  /// parts. Each rank then keeps as much as possible of the data that it already has.
  void assign_parts(int first, int last, std::vector<int>& owners) const {
    std::vector<std::pair<std::uint64_t, int>> middles;
    middles.reserve(last - first);
    for (auto group = std::ranges::lower_bound(bounds_, first); *group < last; ++group) {
      const int count = group[1] - group[0];
      for (int index = 0; index < count; ++index) {
        const Part part = nth_part(index, count);
        middles.emplace_back(part.from + part.to, holders_[*group + index]);
      }
    }
    std::ranges::stable_sort(middles);
    for (int index = 0; index < last - first; ++index)
      owners[first + index] = middles[index].second;
  }

  /// `peers` hold equal parts, in that order. Appends a copy of `prototype` for each peer whose
  /// part overlaps `part`.
  static void add_overlaps(Part part, std::span<const int> peers, Transfer prototype,
                           std::vector<Transfer>& transfers) {
    const auto count = static_cast<int>(peers.size());
    for (int index = part_at(part.from, count); index < count; ++index) {
      const Part theirs = nth_part(index, count);
      if (theirs.from >= part.to) break;
      prototype.peer = peers[index];
      prototype.part = {std::max(part.from, theirs.from), std::min(part.to, theirs.to)};
      transfers.push_back(prototype);
    }
  }

  static Part part_of(int rank, std::span<const int> group) {
    return nth_part(static_cast<int>(std::ranges::find(group, rank) - group.begin()),
                    static_cast<int>(group.size()));
  }

  [[nodiscard]] Stage stage_of(int rank, int first, int last,
                               std::span<const int> all_owners) const {
    const auto owners = all_owners.subspan(first, last - first);
    Stage stage;
    stage.owned = part_of(rank, owners);
    for (auto group = std::ranges::lower_bound(bounds_, first); *group < last; ++group) {
      const auto holders = std::span(holders_).subspan(group[0], group[1] - group[0]);
      const std::vector<LeafSpan> partials = partials_of(group[0], group[1]);
      const Transfer prototype{.part = {},
                               .first_input = static_cast<int>(stage.inputs.size()),
                               .input_count = static_cast<int>(partials.size())};
      stage.inputs.insert(stage.inputs.end(), partials.begin(), partials.end());
      add_overlaps(stage.owned, holders, prototype, stage.receives);
      if (rank >= group[0] && rank < group[1]) {
        stage.held = part_of(rank, holders);
        add_overlaps(stage.held, owners, prototype, stage.sends);
      }
    }
    stage.additions = additions_of(stage.inputs, leaves_);
    return stage;
  }

  int leaves_;
  int ranks_;
  Bounds bounds_;
  /// Within each group's bounds: the ranks that hold its first, second, ... part.
  std::vector<int> holders_;
};

}  // namespace

std::vector<Stage> make_schedule(int leaves, int ranks, int rank, std::span<const int> host_of,
                                 Swap swap) {
  Merger merger(leaves, ranks);
  std::vector<Stage> stages;
  const std::vector<HostRun> runs = host_runs(host_of, /*shares_memory=*/true);
  if (!runs.empty() && std::ssize(runs) < ranks) {
    stages.push_back(merger.merge(bounds_of(runs), rank));
    stages.back().within_host = true;
  }
  while (stages.empty() || merger.groups() > 1) {
    if (swap == Swap::where_possible && merger.can_swap()) {
      stages.push_back(merger.swap(rank));
      break;
    }
    stages.push_back(merger.merge(merger.next_bounds(), rank));
  }
  return stages;
}

}  // namespace distinit::detail
