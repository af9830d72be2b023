#include "reduce/tree.hpp"

#include <algorithm>
#include <bit>

namespace distinit::detail {
namespace {

/// Whether two subtrees are the left and the right child of one node.
bool are_siblings(LeafSpan left, LeafSpan right, int leaves) {
  const std::int64_t parent_width = 2 * std::int64_t{left.size()};
  return left.last == right.first && left.first % parent_width == 0 &&
         right.last == std::min<std::int64_t>(left.first + parent_width, leaves);
}

/// Puts the next subtree on a stack of subtrees, merges siblings, and returns the number of merges.
int push_subtree(std::vector<LeafSpan>& stack, LeafSpan subtree, int leaves) {
  int merges = 0;
  for (; !stack.empty() && are_siblings(stack.back(), subtree, leaves); ++merges) {
    subtree.first = stack.back().first;
    stack.pop_back();
  }
  stack.push_back(subtree);
  return merges;
}

}  // namespace

std::size_t share_start(std::size_t count, int ranks, int rank) {
  return rank * (count / ranks) + std::min<std::size_t>(rank, count % ranks);
}

LeafSpan owned_leaves(int leaves, int ranks, int rank) {
  return owned_leaves(leaves, ranks, rank, rank + 1);
}

LeafSpan owned_leaves(int leaves, int ranks, int first_rank, int last_rank) {
  return {static_cast<int>(share_start(leaves, ranks, first_rank)),
          static_cast<int>(share_start(leaves, ranks, last_rank))};
}

LeafSpan first_subtree_of(LeafSpan span, int leaves) {
  // A subtree starts at a multiple of its width, and the tree's last leaf may cut it short.
  const int first = span.first;
  std::int64_t width = first == 0 ? std::bit_ceil<std::uint32_t>(leaves) : first & -first;
  const auto last = [&] { return static_cast<int>(std::min<std::int64_t>(first + width, leaves)); };
  while (last() > span.last) width /= 2;
  return {first, last()};
}

std::vector<LeafSpan> subtrees_of(LeafSpan span, int leaves) {
  std::vector<LeafSpan> subtrees;
  for (int first = span.first; first < span.last; first = subtrees.back().last)
    subtrees.push_back(first_subtree_of({first, span.last}, leaves));
  return subtrees;
}

std::size_t most_partials_of_a_rank(int leaves, int ranks) {
  std::size_t most = 1;
  for (int rank = 0; rank < std::min(ranks, leaves); ++rank) {
    most = std::max(most, subtrees_of(owned_leaves(leaves, ranks, rank), leaves).size());
  }
  return most;
}

std::vector<Addition> additions_of(std::span<const LeafSpan> inputs, int leaves) {
  std::vector<LeafSpan> stack;
  std::vector<std::uint8_t> merges;
  merges.reserve(inputs.size());
  for (const LeafSpan input : inputs)
    merges.push_back(static_cast<std::uint8_t>(push_subtree(stack, input, leaves)));

  std::vector<Addition> additions;
  int next = 0;
  for (const LeafSpan result : stack) {
    Addition& addition = additions.emplace_back(Addition{next, {}});
    for (; next < std::ssize(inputs) && inputs[next].last <= result.last; ++next) {
      addition.merges.push_back(merges[next]);
    }
  }
  return additions;
}

}  // namespace distinit::detail
