#include "reduce/tree.hpp"

#include <algorithm>
#include <bit>

namespace distinit::detail {

std::size_t share_start(std::size_t count, int ranks, int rank) {
  return rank * (count / ranks) + std::min<std::size_t>(rank, count % ranks);
}

LeafSpan owned_leaves(int leaves, int ranks, int rank) {
  return {static_cast<int>(share_start(leaves, ranks, rank)),
          static_cast<int>(share_start(leaves, ranks, rank + 1))};
}

std::vector<LeafSpan> subtrees_of(LeafSpan span, int leaves) {
  std::vector<LeafSpan> subtrees;
  for (int first = span.first; first < span.last; first = subtrees.back().last) {
    // A subtree starts at a multiple of its width, and the last leaf may cut it short.
    std::int64_t width = first == 0 ? std::bit_ceil<std::uint32_t>(leaves) : first & -first;
    const auto last = [&] {
      return static_cast<int>(std::min<std::int64_t>(first + width, leaves));
    };
    while (last() > span.last) width /= 2;
    subtrees.push_back({first, last()});
  }
  return subtrees;
}

std::size_t most_partials_of_a_rank(int leaves, int ranks) {
  std::size_t most = 1;
  for (int rank = 0; rank < std::min(ranks, leaves); ++rank) {
    most = std::max(most, subtrees_of(owned_leaves(leaves, ranks, rank), leaves).size());
  }
  return most;
}

bool are_siblings(LeafSpan left, LeafSpan right, int leaves) {
  const std::int64_t parent_width = 2 * std::int64_t{left.size()};
  return left.last == right.first && left.first % parent_width == 0 &&
         right.last == std::min<std::int64_t>(left.first + parent_width, leaves);
}

int push_subtree(std::vector<LeafSpan>& stack, LeafSpan subtree, int leaves) {
  int merges = 0;
  for (; !stack.empty() && are_siblings(stack.back(), subtree, leaves); ++merges) {
    subtree.first = stack.back().first;
    stack.pop_back();
  }
  stack.push_back(subtree);
  return merges;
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
