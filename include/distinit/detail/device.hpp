#pragma once

#include <cstddef>
#include <distinit/detail/core.hpp>
#include <distinit/op.hpp>
#include <span>

// The operations of <distinit/detail/core.hpp> for device memory. Not part of the public API.

namespace distinit::detail {

namespace device {
class Memory;
}

/// Where a result in device memory goes.
struct Destination {
  /// Existing device memory, which must have exactly the result's size.
  std::span<std::byte> bytes{};
  /// If this is set, the operation allocates the result here and ignores `bytes`. The object must
  /// outlive the operation.
  device::Memory* fresh = nullptr;
};

enum class DeviceKind {
  broadcast,
  allreduce,
  allgather,
  reduce_scatter_sum,
  alltoall,
  send,
  receive
};

/// The arguments of any operation on device memory. `in_place` makes them for an operation that
/// overwrites its values, and `into` for one that has a separate result.
struct DeviceCall {
  template <class T>
  static DeviceCall in_place(DeviceKind kind, std::span<T> values, void* stream, int peer,
                             Op op = Op::sum) {
    static_assert(!std::is_const_v<T>, "this operation writes to its values");
    return {kind, values_of(values), stream, op, peer};
  }

  template <class T>
  static DeviceCall into(std::span<T> result, DeviceKind kind, std::span<const T> values,
                         void* stream, std::span<const std::size_t> counts = {}) {
    return {.kind = kind,
            .values = values_of(values),
            .stream = stream,
            .counts = counts,
            .result = {std::as_writable_bytes(result)}};
  }

  DeviceKind kind;
  Values values;
  /// A cudaStream_t, after whose earlier work the operation runs.
  void* stream = nullptr;
  Op op = Op::sum;
  /// The root of a broadcast, or the other rank of a send or a receive.
  int peer = 0;
  /// How many rows an alltoall sends to each rank.
  std::span<const std::size_t> counts{};
  Destination result{};
};

/// Runs or starts the operation. Other ranks may make the same call on host memory, and the bits
/// are the same.
Work on_device(const Group& group, const DeviceCall& call, Label label, Mode mode);

/// Starts the operation of <distinit/detail/core.hpp> that `call` describes, with `result` in place
/// of the call's own. The values are in host memory, unless they have a `DeviceDispatch`.
Work start_operation(const Group& group, const DeviceCall& call, Result result, Label label,
                     Mode mode);

}  // namespace distinit::detail
