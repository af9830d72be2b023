#include "reduce/schedule.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>

#include "collective/butterfly.hpp"
#include "reduce/traffic.hpp"
#include "support/mix.hpp"
#include "support/property.hpp"

namespace distinit::test {
namespace {

using namespace detail;
using Schedules = std::vector<std::vector<Stage>>;

/// An addition that is neither associative nor commutative: equal results mean equal trees.
std::uint64_t grafted(std::uint64_t lower, std::uint64_t upper) {
  return mixed(3 * mixed(lower) + upper);
}

std::uint64_t tree_shape(LeafSpan span) {
  if (span.size() == 1) return span.first + 1;
  const int middle = span.first + static_cast<int>(std::bit_floor<unsigned>(span.size() - 1));
  return grafted(tree_shape({span.first, middle}), tree_shape({middle, span.last}));
}

std::uint64_t run_addition(const Addition& addition, std::span<const std::uint64_t> inputs) {
  std::vector<std::uint64_t> stack;
  for (std::size_t i = 0; i < addition.merges.size(); ++i) {
    std::uint64_t top = inputs[addition.first_input + i];
    for (int merge = 0; merge < addition.merges[i]; ++merge, stack.pop_back())
      top = grafted(stack.back(), top);
    stack.push_back(top);
  }
  return stack.size() == 1 ? stack[0] : 0;
}

bool holds_position(Part part, std::uint64_t position) {
  return part.from <= position && position < part.to;
}

/// Follows one element through the schedules of the ranks that handle it. Returns its total, or 0
/// if a receive has no send to match.
std::uint64_t follow_element(int leaves, int ranks, std::span<const int> host_of,
                             std::uint64_t position, Swap swap = Swap::never) {
  std::map<int, std::vector<std::uint64_t>> held;
  Schedules schedules(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    schedules[rank] = make_schedule(leaves, ranks, rank, host_of, swap);
    for (held[rank] = {};
         const LeafSpan span : subtrees_of(owned_leaves(leaves, ranks, rank), leaves))
      held[rank].push_back(tree_shape(span));
  }
  for (std::size_t index = 0; index < schedules[0].size(); ++index) {
    std::map<int, std::vector<std::uint64_t>> made;
    std::set<int> senders;
    for (int rank = 0; rank < ranks; ++rank) {
      const Stage& stage = schedules[rank].at(index);
      if (!holds_position(stage.owned, position)) continue;
      std::vector<std::uint64_t> inputs(stage.inputs.size());
      for (const Transfer& from : stage.receives) {
        if (!holds_position(from.part, position)) continue;
        const auto& sends = schedules[from.peer][index].sends;
        const auto to = std::ranges::find(sends, rank, &Transfer::peer);
        if (to == sends.end() || to->part != from.part ||
            std::ssize(held.at(from.peer)) != from.input_count)
          return 0;
        std::ranges::copy(held.at(from.peer), inputs.begin() + from.first_input);
        senders.insert(from.peer);
      }
      for (made[rank] = {}; const Addition& addition : stage.additions)
        made[rank].push_back(run_addition(addition, inputs));
    }
    if (senders.size() != held.size()) return 0;
    held = std::move(made);
  }
  const std::size_t makers = schedules[0].back().is_swap ? 2 : 1;
  if (held.size() != makers || held.begin()->second != held.rbegin()->second) return 0;
  return held.begin()->second.at(0);
}

/// In buffers, forwards and backwards, to the peers that `counts`.
double buffers_sent(const std::vector<Stage>& stages, const auto& counts) {
  return traffic_of(stages, counts).sent;
}

TEST_CASE("ranks own consecutive leaves, as few subtrees") {
  check_property([] {
    const int leaves = pick(1, 100000);
    const int ranks = pick(1, 40);
    int next = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const LeafSpan own = owned_leaves(leaves, ranks, rank);
      RC_ASSERT(own.size() == leaves / ranks || own.size() == leaves / ranks + 1);
      const std::vector<LeafSpan> subtrees = subtrees_of(own, leaves);
      RC_ASSERT(subtrees.size() <= 2U * std::bit_width<unsigned>(own.size()));
      for (const LeafSpan subtree : subtrees)
        RC_ASSERT(std::exchange(next, subtree.last) == subtree.first);
    }
    RC_ASSERT(next == leaves);
  });
  CHECK(subtrees_of({0, INT32_MAX}, INT32_MAX).size() == 1);
}

TEST_CASE("the schedule adds in the tree's order on any ranks and hosts") {
  check_property([] {
    const int leaves = pick(1, 150);
    std::vector<int> host_of(pick(1, 100));
    const int run_length = pick(1, 6);
    for (std::size_t rank = 1; rank < host_of.size(); ++rank)
      host_of[rank] = (host_of[rank - 1] + (pick(0, run_length) == 0 ? 1 : 0)) % 4;
    const auto ranks = static_cast<int>(host_of.size());
    const auto position = pick<std::uint64_t>(0, Part::whole);
    RC_ASSERT(follow_element(leaves, ranks, host_of, position) == tree_shape({0, leaves}));
    RC_ASSERT(follow_element(leaves, ranks, host_of, position, Swap::where_possible) ==
              tree_shape({0, leaves}));
    RC_ASSERT(follow_element(leaves, ranks, {}, Part::whole / ranks * (ranks / 2)) ==
              tree_shape({0, leaves}));
  });
  CHECK(tree_shape({0, 3}) != grafted(1, grafted(2, 3)));
}

TEST_CASE("the schedule holds for 1,000 and 4,096 ranks") {
  const auto [leaves, ranks, host_size] =
      GENERATE(table<int, int, int>({{4096, 4096, 8}, {2000, 1000, 1}, {777, 1000, 6}}));
  std::vector<int> host_of(ranks);
  for (int rank = 0; rank < ranks; ++rank) host_of[rank] = rank / host_size;
  CHECK(follow_element(leaves, ranks, host_of, 0x9E3779B9) == tree_shape({0, leaves}));
}

TEST_CASE("with a subtree each, a rank sends no more than in a ring all-reduce") {
  check_property([] {
    const int ranks = pick(1, pick(0, 2) == 0 ? 20 : 4097);
    const int rank = pick(0, ranks);
    const double ring = 2.0 * (ranks - 1) / ranks + 1e-5;
    RC_ASSERT(buffers_sent(make_schedule(ranks << pick(0, 4), ranks, rank),
                           [&](int peer) { return peer != rank; }) <= ring);
  });
}

TEST_CASE("only whole-host partials cross between hosts") {
  std::vector<int> host_of(32);
  for (int rank = 0; rank < 32; ++rank) host_of[rank] = rank / 8;
  const auto [sent, received] =
      traffic_of(make_schedule(64, 32, 11, host_of), [&](int peer) { return host_of[peer] != 1; });
  CHECK(sent == 2 * 0.75 / 8);
  CHECK(received == sent);
}

TEST_CASE("the last two groups swap only where that sends no more") {
  const auto [leaves, ranks, host_size, swaps] =
      GENERATE(table<int, int, int, bool>({{2, 2, 1, true},
                                           {8, 4, 2, true},
                                           {16, 6, 3, false},
                                           {3, 2, 1, true},
                                           {128, 128, 2, true},
                                           {24, 4, 2, false},
                                           {3, 3, 2, false},
                                           {1, 2, 1, false},
                                           {2, 2, 2, false}}));
  CAPTURE(leaves, ranks, host_size);
  std::vector<int> host_of(ranks);
  for (int rank = 0; rank < ranks; ++rank) host_of[rank] = rank / host_size;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto is_other = [&](int peer) { return peer != rank; };
    const std::vector<Stage> stages =
        make_schedule(leaves, ranks, rank, host_of, Swap::where_possible);
    CHECK(stages.back().is_swap == swaps);
    CHECK(buffers_sent(stages, is_other) ==
          buffers_sent(make_schedule(leaves, ranks, rank, host_of), is_other));
  }
  CHECK(follow_element(leaves, ranks, host_of, 0x9E3779B9, Swap::where_possible) ==
        tree_shape({0, leaves}));
}

TEST_CASE("the opening exchange combines ranks in the tree's order") {
  const int ranks = GENERATE(range(1, 40), 1025, 4096);
  std::vector<std::vector<ButterflyRound>> rounds(ranks);
  std::vector<std::uint64_t> values(ranks);
  for (int rank = 0; rank < ranks; ++rank) rounds[rank] = butterfly_rounds(ranks, rank);
  std::iota(values.begin(), values.end(), 1);

  std::ptrdiff_t unmatched = 0;
  for (std::size_t index = 0; index < rounds[0].size(); ++index) {
    const std::vector<std::uint64_t> before = values;
    for (int rank = 0; rank < ranks; ++rank) {
      const auto& [source, swaps, passes_to] = rounds[rank][index];
      for (const int peer : passes_to) unmatched += rounds[peer][index].source != rank ? 1 : 0;
      if (swaps) {
        values[rank] = grafted(before[std::min(rank, source)], before[std::max(rank, source)]);
      } else if (source >= 0) {
        unmatched += std::ranges::count(rounds[source][index].passes_to, rank) != 1 ? 1 : 0;
        values[rank] = values[source];
      }
    }
  }
  CHECK(unmatched == 0);
  CHECK(std::ranges::count(values, tree_shape({0, ranks})) == ranks);
}

}  // namespace
}  // namespace distinit::test
