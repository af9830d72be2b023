#pragma once

#include <algorithm>
#include <distinit/group.hpp>
#include <optional>

#include "reduce/tree.hpp"

namespace distinit::detail {

/// Divides a step's micro-batches among the leaves of the sum tree, and the leaves among the ranks.
///
/// By default each micro-batch is a leaf. With `max_ranks` there are at most that many leaves, each
/// of consecutive micro-batches, and the first leaves have one more than the rest. A leaf never
/// spans two ranks. Users' results depend on this division, so it may never change.
class Dealing {
 public:
  /// Throws if a count is below 1.
  Dealing(const Group& group, int micro_batches, std::optional<int> max_ranks);

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int micro_batches() const { return micro_batches_; }
  [[nodiscard]] int leaves() const { return leaves_; }
  [[nodiscard]] LeafSpan micro_batches_of(int leaf) const {
    return owned_leaves(micro_batches_, leaves_, leaf);
  }
  [[nodiscard]] LeafSpan own_leaves() const { return own_leaves_; }
  [[nodiscard]] LeafSpan own_micro_batches() const {
    return owned_leaves(micro_batches_, leaves_, own_leaves_.first, own_leaves_.last);
  }
  [[nodiscard]] bool has_any_rank_several() const {
    return micro_batches_ > std::min(ranks_, leaves_);
  }

 private:
  int ranks_;
  int micro_batches_;
  int leaves_;
  LeafSpan own_leaves_;
};

}  // namespace distinit::detail
