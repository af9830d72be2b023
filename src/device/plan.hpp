#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "device/launches.hpp"

// The planners, which list what one GPU does for one collective. They are pure functions that never
// touch CUDA; `PlanRunner` executes their result.
//
// A plan is a pipeline of rounds. A round's moves are one grouped NCCL call, and its merges are one
// kernel launch that follows on a second stream. So the merges of round r run during the moves of
// round r + 1, and round r + 2 can send their results.

namespace distinit::detail::device {

struct Round {
  std::vector<Move> moves;
  std::vector<Merge> merges;
  /// How many of the sum's segments must have their input ready before this round starts.
  std::size_t segments = 1;
};

using Plan = std::vector<Round>;

/// Assigns addresses in temporary device memory to the partial sums that a plan receives or makes.
/// Call a planner twice: once to learn the size, and again after `place_at`. The rounds use a few
/// regions in rotation, so the size does not grow with the number of rounds.
class Scratch {
 public:
  [[nodiscard]] std::size_t bytes() const;
  void place_at(Address start);

  /// Room for what a round receives. Round + 2 uses the same memory again.
  [[nodiscard]] Address for_input(std::size_t round, std::size_t bytes);
  /// Room for the results of a round's merges. Round + 3 uses the same memory again.
  [[nodiscard]] Address for_result(std::size_t round, std::size_t bytes);

 private:
  struct Region {
    Address start = 0;
    std::size_t bytes = 0;
    /// The bytes that each round has taken.
    std::vector<std::size_t> used;

    [[nodiscard]] Address take(std::size_t round, std::size_t wanted);
  };

  /// Two for inputs, then three for results.
  std::array<Region, 5> regions_;
};

/// The ranks of a reduction, and the number of leaves that they share.
struct SumTopology {
  int leaves;
  int rank;
  std::span<const int> host_of;
  /// The most bytes that a rank sends of one piece. Larger pieces need more scratch, and fewer NCCL
  /// calls.
  std::size_t piece_bytes;

  [[nodiscard]] int size() const { return static_cast<int>(host_of.size()); }
};

/// Gives every rank the totals, by the schedule of the host's sums. All segments share one
/// pipeline.
[[nodiscard]] Plan plan_allreduce(const SumTopology& topology, std::span<const Segment> segments,
                                  Scratch& scratch);

/// Gives rank r the elements from `bounds[r]` to `bounds[r + 1]`, at the start of its total.
[[nodiscard]] Plan plan_reduce_scatter(const SumTopology& topology, const Segment& segment,
                                       std::span<const std::size_t> bounds, Scratch& scratch);

/// `sizes` holds the number of bytes that each rank contributes.
[[nodiscard]] Plan plan_allgather(int rank, Address own, std::span<const std::size_t> sizes,
                                  Address all);

[[nodiscard]] Plan plan_alltoall(int rank, Address from, std::span<const std::size_t> from_sizes,
                                 Address to, std::span<const std::size_t> to_sizes);

}  // namespace distinit::detail::device
