#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "device/launches.hpp"

// What a GPU does for one operation. Pure: nothing here touches CUDA.
//
// A plan is a series of ticks. A tick's moves are one NCCL group, and its merges are one launch
// that follows the group on a second stream. So a tick's merges run beside the next tick's moves,
// and the tick after that can send their results.

namespace distinit::detail::device {

struct Tick {
  std::vector<Move> moves;
  std::vector<Merge> merges;
  /// How many of the sum's segments must be ready.
  std::size_t segments = 1;
};

using Plan = std::vector<Tick>;

/// Where partials lie between their ticks. Plan once to learn its size, and again once it has a
/// place.
class Scratch {
 public:
  [[nodiscard]] std::size_t bytes() const;
  void place_at(Address start);

  /// Room for what a tick receives. Its merges have read that when the tick after the next starts.
  [[nodiscard]] Address for_input(std::size_t tick, std::size_t bytes);
  /// Room for what a tick's merges make, which lasts through the merges of the tick after the next.
  [[nodiscard]] Address for_result(std::size_t tick, std::size_t bytes);

 private:
  struct Region {
    Address start = 0;
    std::size_t bytes = 0;
    /// By tick.
    std::vector<std::size_t> used;

    [[nodiscard]] Address take(std::size_t tick, std::size_t wanted);
  };

  /// Two for inputs, then three for results.
  std::array<Region, 5> regions_;
};

/// One buffer of a reduction.
struct Segment {
  DType dtype = DType::float32;
  Op op = Op::sum;
  std::size_t elements = 0;
  /// This rank's subtrees. Exactly those of one leaf are narrow.
  std::vector<Partial> partials{};
  /// Narrow. It may lie on a partial of the same type.
  Address total = 0;
};

/// Who reduces, and over how many leaves.
struct Team {
  int leaves;
  int rank;
  std::span<const int> host_of;
  /// What a rank sends of one piece, at most. It bounds the scratch, and hides the cost of a group.
  std::size_t piece_bytes;

  [[nodiscard]] int size() const { return static_cast<int>(host_of.size()); }
};

/// Gives every rank the totals, by the schedule of the host's sums. All segments share one
/// pipeline.
[[nodiscard]] Plan plan_allreduce(const Team& team, std::span<const Segment> segments,
                                  Scratch& scratch);

/// Gives rank r the elements from `bounds[r]` to `bounds[r + 1]`, at the start of its total.
[[nodiscard]] Plan plan_reduce_scatter(const Team& team, const Segment& segment,
                                       std::span<const std::size_t> bounds, Scratch& scratch);

/// `sizes` are the bytes of each rank.
[[nodiscard]] Plan plan_allgather(int rank, Address own, std::span<const std::size_t> sizes,
                                  Address all);

[[nodiscard]] Plan plan_alltoall(int rank, Address from, std::span<const std::size_t> from_sizes,
                                 Address to, std::span<const std::size_t> to_sizes);

}  // namespace distinit::detail::device
