#pragma once

#include <cstdint>
#include <span>
#include <vector>

// The sum tree, which is a stored format: T(lo,hi) = T(lo,m) + T(m,hi), where m - lo is the largest
// power of two below hi - lo.

namespace distinit::detail {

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

/// The largest whole subtrees that make up `span`, in order: at most 2 log2(leaves) of them.
[[nodiscard]] std::vector<LeafSpan> subtrees_of(LeafSpan span, int leaves);

/// The most subtrees that the leaves of any one rank make up; at least 1.
[[nodiscard]] std::size_t most_partials_of_a_rank(int leaves, int ranks);

/// Whether two subtrees are the left and the right child of one node.
[[nodiscard]] bool are_siblings(LeafSpan left, LeafSpan right, int leaves);

/// Puts the next subtree on a stack of them, merging siblings, and returns how many merges it made.
int push_subtree(std::vector<LeafSpan>& stack, LeafSpan subtree, int leaves);

/// How to add consecutive partial sums into that of their subtree, as a stack program: push input
/// `first_input + i`, then `merges[i]` times replace the top two with (lower + upper).
struct Addition {
  int first_input = 0;
  std::vector<std::uint8_t> merges;
};

/// One addition for each of the largest subtrees that the consecutive subtrees `inputs` make up.
[[nodiscard]] std::vector<Addition> additions_of(std::span<const LeafSpan> inputs, int leaves);

}  // namespace distinit::detail
