#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "collective/channel.hpp"
#include "reduce/reduction.hpp"
#include "reduce/schedule.hpp"
#include "support/buffer.hpp"

namespace distinit::detail {

/// Runs the schedule for one number of leaves, over shared memory within a host and MPI beyond.
///
/// Pieces move through the stages as through a pipeline. In one tick every stage starts to send a
/// piece, forwards and backwards. Then each waits for its oldest piece and adds that, while the
/// newer ones keep the link busy in both directions.
class Reducer {
 public:
  /// Whether the first `bytes` of the partials are there yet.
  using Supply = std::function<bool(std::size_t bytes)>;

  Reducer(Channel& channel, int leaves);

  /// The data of a collective that all ranks have opened. `partials` are this rank's subtrees, of
  /// which it reduces `count` wide elements from number `offset` on. `total` may lie on any of
  /// them.
  Task run(Reduction reduction, std::span<const std::byte* const> partials, std::size_t offset,
           std::byte* total, std::size_t count, const Supply* supply = nullptr);

 private:
  class Pipeline;

  Channel* channel_;
  std::vector<Stage> stages_;
  /// These two are the same on all ranks.
  std::size_t piece_bytes_ = 0;
  std::size_t window_ = 0;
  /// Shared memory, where the host has it, can carry the first stage.
  bool fits_host_memory_ = false;
  /// For each stage: what it has received, and the partials that it has made.
  std::vector<Buffer> received_;
  std::vector<Buffer> made_;
  Buffer input_pointers_;
};

}  // namespace distinit::detail
