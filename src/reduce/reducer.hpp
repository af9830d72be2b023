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

/// Runs an allreduce in host memory, by the schedule of `reduce/schedule.hpp`. It uses shared
/// memory within a host, and MPI between hosts.
///
/// The buffer is cut into pieces, which move through the stages as through a pipeline. In each
/// round, every stage starts to send one piece forwards and one backwards. It then waits for its
/// oldest piece and adds that, while the newer pieces keep the network busy in both directions.
class Reducer {
 public:
  /// Says whether the first `bytes` of the partials have been written yet.
  using IsReady = std::function<bool(std::size_t bytes)>;

  Reducer(Channel& channel, int leaves);

  /// Moves the data of a collective that all ranks have already opened. `partials` are this rank's
  /// partial sums, of which it reduces `count` wide elements from number `offset` on. `total` may
  /// overwrite those elements of any partial. With `is_ready`, it waits for each piece's input.
  Task run(Reduction reduction, std::span<const std::byte* const> partials, std::size_t offset,
           std::byte* total, std::size_t count, const IsReady* is_ready = nullptr);

 private:
  class Pipeline;

  Channel* channel_;
  std::vector<Stage> stages_;
  /// The size of a piece, and how many pieces are in flight on each hop. Equal on all ranks.
  std::size_t piece_bytes_ = 0;
  std::size_t window_ = 0;
  /// Whether the first stage can use shared memory, if the host has any.
  bool fits_host_memory_ = false;
  /// For each stage: the partials that this rank receives, and those that its additions make.
  std::vector<Buffer> received_;
  std::vector<Buffer> made_;
  Buffer input_pointers_;
};

}  // namespace distinit::detail
