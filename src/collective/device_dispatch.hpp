#pragma once

#include <distinit/detail/core.hpp>
#include <functional>
#include <memory>

#include "collective/channel.hpp"

namespace distinit::detail {

/// The hook through which an operation on device memory leaves the host's code.
///
/// Each collective checks its arguments and describes its `Call` in one place, for any memory. If
/// its `Values` carry a `DeviceDispatch`, it then passes the rest of the work to that object. The
/// implementation is in `device/operations.cpp`, which this layer may not include.
class DeviceDispatch : public std::enable_shared_from_this<DeviceDispatch> {
 public:
  /// The operation for host memory. The device code runs it on a copy if it cannot use NCCL.
  using HostTask = std::function<Task(Channel&, const Call&, Values, Result)>;

  virtual ~DeviceDispatch() = default;

  virtual Task run_collective(Channel& channel, const Call& call, HostTask on_host) = 0;
  /// Moves the data of a point-to-point message, after the send and the receive have matched.
  virtual Task run_message(Queue& queue, bool peer_uses_device) = 0;
};

/// As `Channel::start`, for an operation on `values`. `make_task` is a `HostTask`, and must capture
/// by value.
Work start_on_values(const Group& group, const Call& call, Mode mode, Values values, Result result,
                     const auto& make_task) {
  return Channel::start(group, call, mode, [&](Channel& channel, const Call& kept) {
    if (values.dispatch != nullptr)
      return values.dispatch->run_collective(channel, kept, make_task);
    return make_task(channel, kept, values, result);
  });
}

/// Moves the data of a point-to-point message in host memory.
Task move_message(Queue& queue, bool is_sending, std::span<std::byte> bytes);

}  // namespace distinit::detail
