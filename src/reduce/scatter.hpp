#pragma once

#include <cstddef>
#include <distinit/detail/core.hpp>
#include <distinit/sharded_sum.hpp>
#include <span>

#include "collective/channel.hpp"
#include "reduce/reduction.hpp"

namespace distinit::detail {

/// The arguments of a reduce-scatter: a sum in the tree, of whose total each rank gets one shard.
struct ScatteredSum {
  Reduction reduction;
  int leaves;
  /// This rank's partial sums, each of `count` elements. Unless `are_wide`, they have the caller's
  /// type.
  std::span<const std::byte* const> partials;
  bool are_wide;
  std::size_t count;
  /// Shards are whole rows of this many elements.
  std::size_t row;
  Result shard;
};

[[nodiscard]] Shard shard_of(std::size_t count, std::size_t row, int ranks, int rank);

/// Opens the collective `call`, and runs the reduce-scatter in host memory.
Task reduce_scatter(Channel& channel, const Call& call, ScatteredSum sum);

}  // namespace distinit::detail
