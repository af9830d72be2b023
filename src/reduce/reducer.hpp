#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collective/channel.hpp"
#include "reduce/schedule.hpp"
#include "support/buffer.hpp"

namespace distinit::detail {

/// Runs the schedule for one number of leaves, over shared memory within a host and MPI beyond.
///
/// Pieces move through the stages as through a pipeline. In one tick every stage sends its piece,
/// forwards and backwards, then all wait once, then all add.
class Reducer {
 public:
  Reducer(Channel& channel, int leaves);

  /// The data of a collective that all ranks have entered. `partials` are this rank's subtrees, and
  /// `total` may be the first of them. Both have `count` floats or doubles.
  template <class W>
  void run(std::span<const W* const> partials, W* total, std::size_t count);

 private:
  template <class W>
  class Pipeline;

  Channel* channel_;
  std::vector<Stage> stages_;
  /// The same on all ranks.
  std::size_t piece_bytes_ = 0;
  /// Null unless shared memory carries the first stage.
  HostMemory* shared_ = nullptr;
  /// For each stage: what it has received, and the partials that it has made.
  std::vector<Buffer> received_;
  std::vector<Buffer> made_;
  Buffer input_pointers_;
};

}  // namespace distinit::detail
