#pragma once

#include "device/gpu.hpp"

namespace distinit::detail::device {

/// Keeps the calls of one sum in order, though each may come with another stream.
class StreamOrder {
 public:
  explicit StreamOrder(const OwnGpu& gpu) : last_(gpu) {}

  /// Calls `queue_work`, whose work on `stream` follows that of all earlier calls.
  void queue(Stream stream, const auto& queue_work) {
    last_.precede(stream);
    queue_work();
    last_.record(stream);
  }

  /// The end of the latest call.
  [[nodiscard]] const Event& last() const { return last_; }

 private:
  Event last_;
};

}  // namespace distinit::detail::device
