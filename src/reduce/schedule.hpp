#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "reduce/tree.hpp"

// The schedule of an allreduce: which rank sends which partial sum to whom. It is a pure function
// of the layout, and the same schedule runs over MPI, shared memory and NCCL. A buffer is summed
// one piece at a time. A "group" here is a set of consecutive ranks, and not a `Group`. At first
// each rank is a group of its own, and holds the whole piece of its partial sums. In each stage,
// neighbouring groups merge, as in a reduce-scatter: the piece is divided among the ranks of the
// merged group, and each rank receives all partial sums for its part and adds them. After the last
// stage, each rank has the total of one part. The stages then run backwards, as in an allgather,
// until every rank has the total of the whole piece.

namespace distinit::detail {

/// A part of a piece. Its bounds are fractions of 2^32, so that one schedule serves any length.
struct Part {
  static constexpr std::uint64_t whole = std::uint64_t{1} << 32U;

  std::uint64_t from = 0;
  std::uint64_t to = whole;

  /// The part's elements in a piece of `length`, which must be below 2^32. The part may be empty.
  [[nodiscard]] std::size_t begin(std::size_t length) const { return from * length / whole; }
  [[nodiscard]] std::size_t end(std::size_t length) const { return to * length / whole; }
  [[nodiscard]] std::size_t size(std::size_t length) const { return end(length) - begin(length); }
  friend bool operator==(const Part&, const Part&) = default;
};

/// A message with one part of `input_count` of the stage's inputs, from `first_input` on.
/// The peer may be this rank itself. Two ranks have at most one transfer each way in a stage.
struct Transfer {
  int peer = 0;
  Part part;
  int first_input = 0;
  int input_count = 0;
};

/// What one rank does in one stage.
struct Stage {
  /// This rank's part before the stage, and after it.
  Part held;
  Part owned;
  /// The partials of all the merging groups, in leaf order.
  std::vector<LeafSpan> inputs;
  /// These cover `held`. Forwards they send this rank's partials; backwards they receive the total.
  std::vector<Transfer> sends;
  /// These cover `owned` once for each group. Forwards they receive partials; backwards they send
  /// the total.
  std::vector<Transfer> receives;
  /// Each addition makes one of the partials that this rank holds after the stage.
  std::vector<Addition> additions;
  /// The ranks of one host merge, so shared memory can carry the data. Only in the first stage.
  bool within_host = false;
  /// Two ranks exchange their partials for one part, and each computes the total, so the stage does
  /// not run backwards. Only in the last stage.
  bool is_swap = false;
};

/// Whether the last stage may be a swap, which needs two equally large groups with one partial
/// each. A swap moves the same bytes in half as many messages, but needs twice the temporary
/// memory.
enum class Swap { never, where_possible };

/// The stages of `rank`; there is at least one. `host_of` gives each rank's host, so that
/// consecutive ranks on one host merge first. Leave it empty to treat all links alike.
[[nodiscard]] std::vector<Stage> make_schedule(int leaves, int ranks, int rank,
                                               std::span<const int> host_of = {},
                                               Swap swap = Swap::never);

}  // namespace distinit::detail
