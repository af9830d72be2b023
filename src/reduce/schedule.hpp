#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "reduce/tree.hpp"

// Who sends which partial sum to whom. Pure: MPI, shared memory and NCCL all run this.
//
// A buffer is summed a piece at a time. At first each rank holds the whole piece of the partials
// `subtrees_of(owned_leaves(...))`. In a stage, neighbouring groups of ranks merge: the piece is
// dealt out afresh over the merged group, and each rank receives every group's partials for its new
// part and adds them. After the last stage each rank has the total of one part. The stages then run
// backwards, with totals flowing against the partials, until every rank has the whole piece.

namespace distinit::detail {

/// A part of a piece, in 2^-32ths of its length, so that one schedule serves any length.
struct Part {
  static constexpr std::uint64_t whole = std::uint64_t{1} << 32U;

  std::uint64_t from = 0;
  std::uint64_t to = whole;

  /// Its elements in a piece of `length`, which must be below 2^32. There may be none.
  [[nodiscard]] std::size_t begin(std::size_t length) const { return from * length / whole; }
  [[nodiscard]] std::size_t end(std::size_t length) const { return to * length / whole; }
  [[nodiscard]] std::size_t size(std::size_t length) const { return end(length) - begin(length); }
  friend bool operator==(const Part&, const Part&) = default;
};

/// One part of the stage's inputs `first_input` to `first_input + input_count - 1`, in that order.
/// The peer may be this rank itself. Two ranks have at most one transfer each way in a stage.
struct Transfer {
  int peer = 0;
  Part part;
  int first_input = 0;
  int input_count = 0;
};

struct Stage {
  /// This rank's part before the stage, and after it.
  Part held;
  Part owned;
  /// The partials of all the merging groups, in leaf order.
  std::vector<LeafSpan> inputs;
  /// Cover `held`. Forwards they carry this rank's partials; backwards they bring the total.
  std::vector<Transfer> sends;
  /// Cover `owned` once for each group. Forwards they bring partials; backwards they return totals.
  std::vector<Transfer> receives;
  /// Each makes one of the partials that this rank holds after the stage.
  std::vector<Addition> additions;
  /// Single ranks of one host merge, so shared memory can carry the stage. Only ever the first.
  bool within_host = false;
  /// Two ranks keep their common part, and both add it, so no totals return. Only ever the last.
  bool is_swap = false;
};

/// Whether two like groups that hold one partial each end with a swap. That moves the same bytes in
/// half as many messages, but needs twice the room.
enum class Swap { never, where_possible };

/// The stages of `rank`; there is at least one. `host_of` gives each rank's host, so that ranks in
/// a row on one host merge first. Leave it empty to treat all links alike.
[[nodiscard]] std::vector<Stage> make_schedule(int leaves, int ranks, int rank,
                                               std::span<const int> host_of = {},
                                               Swap swap = Swap::never);

}  // namespace distinit::detail
