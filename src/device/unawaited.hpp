#pragma once

#include <deque>
#include <memory>
#include <string>

#include "device/communicator.hpp"
#include "support/clock.hpp"

namespace distinit::detail::device {

/// The job's operations that are still on the GPU, although no thread waits for them.
///
/// A stream waits for such an operation in place of the host. So the progress thread watches it for
/// errors of NCCL, and gives it the job's deadline. This is an attachment of the job, and is used
/// under the job's lock.
class UnawaitedOperations {
 public:
  explicit UnawaitedOperations(Job& job) : job_(&job) {}

  /// Takes over an operation whose work ends with what `stream` holds now. `communicator` is null
  /// for a single rank. `call` describes the operation in an error.
  [[nodiscard]] std::shared_ptr<const QueuedOnGpu> add(const Communicator* communicator,
                                                       Stream stream, std::string call);

  /// Whether the GPU has finished all of them. It may throw a `GpuError`.
  [[nodiscard]] bool have_ended();
  /// Whether this rank has ever left a transfer to a stream. Its peers then probably do so too.
  [[nodiscard]] bool is_in_use() const { return is_in_use_; }

 private:
  struct Entry;

  /// Calls `have_ended`, warns of a long wait, and fails the job at an error or at the deadline.
  [[nodiscard]] bool watch() noexcept;

  Job* job_;
  std::deque<std::shared_ptr<const Entry>> running_;
  bool is_in_use_ = false;
  bool has_warned_ = false;
  RunningClock clock_{Clock::now()};
  /// When an operation last ended, or the first of those that are running was added.
  Clock::time_point last_advance_;
};

}  // namespace distinit::detail::device
