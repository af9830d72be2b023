#pragma once

#include "device/gpu.hpp"

namespace distinit::detail::device {

/// Keeps the GPU work of one sum in order, although the caller may pass a different stream each
/// time. An event after each piece of work makes the next piece wait for it.
class StreamOrder {
 public:
  explicit StreamOrder(const OwnGpu& gpu) : last_(gpu) {}

  /// Calls `queue_work`, whose work on `stream` then runs after the work of all earlier calls.
  void queue(Stream stream, const auto& queue_work) {
    last_.precede(stream);
    queue_work();
    last_.record(stream);
  }

  /// The event at the end of the most recent call's work.
  [[nodiscard]] const Event& last() const { return last_; }

 private:
  Event last_;
};

}  // namespace distinit::detail::device
