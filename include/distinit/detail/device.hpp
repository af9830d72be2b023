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
  /// Must have the result's size.
  std::span<std::byte> bytes{};
  /// If set, it gets new memory of that size instead. It must outlive the operation.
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
    return {kind, values_of(values), stream, Op::sum, 0, counts, {std::as_writable_bytes(result)}};
  }

  DeviceKind kind;
  Values values;
  /// A cudaStream_t, after whose earlier work the operation runs.
  void* stream = nullptr;
  Op op = Op::sum;
  /// The root, or the other end of a message.
  int peer = 0;
  /// Of an alltoall, in rows.
  std::span<const std::size_t> counts{};
  Destination result{};
};

/// Matches the same operation on another rank's host memory, and gives the same bits.
Work on_device(const Group& group, const DeviceCall& call, Label label, Mode mode);

}  // namespace distinit::detail
