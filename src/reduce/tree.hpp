#pragma once

#include <cstdint>
#include <span>
#include <vector>

// The sum tree fixes the order in which leaves (micro-batches) are added, whichever ranks compute
// them. The total of leaves lo to hi - 1 is T(lo,hi) = T(lo,m) + T(m,hi), where m - lo is the
// largest power of two below hi - lo. Users' results depend on this shape, so it may never change.
// A "partial" is the sum of one complete subtree.

namespace distinit::detail {

/// The most entries of a stack of subtrees: one for each bit of a leaf number, and the new leaf.
inline constexpr std::size_t deepest_stack = 33;

/// The leaves from `first` up to but not including `last`.
struct LeafSpan {
  int first = 0;
  int last = 0;

  [[nodiscard]] int size() const { return last - first; }
  friend bool operator==(const LeafSpan&, const LeafSpan&) = default;
};

/// Where `rank`'s share of `count` things starts. The first `count % ranks` ranks have one more
/// than the rest.
[[nodiscard]] std::size_t share_start(std::size_t count, int ranks, int rank);

/// The share of the leaves that `rank` computes.
[[nodiscard]] LeafSpan owned_leaves(int leaves, int ranks, int rank);

/// The leaves of the ranks from `first_rank` up to but not including `last_rank`.
[[nodiscard]] LeafSpan owned_leaves(int leaves, int ranks, int first_rank, int last_rank);

/// The largest complete subtree at the start of `span`, which must not be empty.
[[nodiscard]] LeafSpan first_subtree_of(LeafSpan span, int leaves);

/// The largest complete subtrees that make up `span`, in order: at most 2 log2(leaves) of them.
[[nodiscard]] std::vector<LeafSpan> subtrees_of(LeafSpan span, int leaves);

/// The most subtrees that the leaves of any one rank make up; at least 1.
[[nodiscard]] std::size_t most_partials_of_a_rank(int leaves, int ranks);

/// A stack program that adds consecutive partial sums into the sum of their subtree. For each i, it
/// pushes input `first_input + i`, and then replaces the top two entries by their sum `merges[i]`
/// times.
struct Addition {
  int first_input = 0;
  std::vector<std::uint8_t> merges;
};

/// One addition for each of the largest subtrees that the consecutive subtrees `inputs` make up.
[[nodiscard]] std::vector<Addition> additions_of(std::span<const LeafSpan> inputs, int leaves);

}  // namespace distinit::detail
