#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <distinit/detail/device.hpp>
#include <distinit/group.hpp>
#include <distinit/label.hpp>
#include <distinit/work.hpp>
#include <span>
#include <type_traits>

// The collectives for memory on the rank's first GPU. They have the same checks, deadlines and bits
// as those for host memory. Each runs after `stream`'s earlier work, but the stream's later work
// does not wait for it. Once the call has returned, or its `Work` has finished, every stream can
// use the result.
//
// A `result` or `shard` must have exactly the size of the result, and must not overlap `values`.

namespace distinit::cuda {

/// Copies `root`'s values to every other rank. All ranks must pass the same number of values.
template <class T>
void broadcast(const Group& group, std::span<T> values, int root, cudaStream_t stream,
               Label label = {}) {
  const auto call =
      detail::DeviceCall::in_place(detail::DeviceKind::broadcast, values, stream, root);
  detail::on_device(group, call, label, detail::Mode::blocking).wait();
}

template <class T>
Work broadcast_async(const Group& group, std::span<T> values, int root, cudaStream_t stream,
                     Label label = {}) {
  const auto call =
      detail::DeviceCall::in_place(detail::DeviceKind::broadcast, values, stream, root);
  return detail::on_device(group, call, label, detail::Mode::async);
}

/// Reduces in place, in the order of `allreduce_sum`.
template <Element T>
void allreduce(const Group& group, std::span<T> values, Op op, cudaStream_t stream,
               Label label = {}) {
  const auto call =
      detail::DeviceCall::in_place(detail::DeviceKind::allreduce, values, stream, /*peer=*/0, op);
  detail::on_device(group, call, label, detail::Mode::blocking).wait();
}

template <Element T>
Work allreduce_async(const Group& group, std::span<T> values, Op op, cudaStream_t stream,
                     Label label = {}) {
  const auto call =
      detail::DeviceCall::in_place(detail::DeviceKind::allreduce, values, stream, /*peer=*/0, op);
  return detail::on_device(group, call, label, detail::Mode::async);
}

/// Writes all ranks' values to `result`, joined in rank order. Their lengths may differ.
template <class T>
void allgather(const Group& group, std::span<const std::type_identity_t<T>> values,
               std::span<T> result, cudaStream_t stream, Label label = {}) {
  const auto call = detail::DeviceCall::into(result, detail::DeviceKind::allgather, values, stream);
  detail::on_device(group, call, label, detail::Mode::blocking).wait();
}

template <class T>
Work allgather_async(const Group& group, std::span<const std::type_identity_t<T>> values,
                     std::span<T> result, cudaStream_t stream, Label label = {}) {
  const auto call = detail::DeviceCall::into(result, detail::DeviceKind::allgather, values, stream);
  return detail::on_device(group, call, label, detail::Mode::async);
}

/// Writes this rank's part of the sum to `shard`. The shards are contiguous and in rank order, and
/// the first `count % size` ranks have one element more than the rest.
template <Element T>
void reduce_scatter_sum(const Group& group, std::span<const std::type_identity_t<T>> values,
                        std::span<T> shard, cudaStream_t stream, Label label = {}) {
  const auto call =
      detail::DeviceCall::into(shard, detail::DeviceKind::reduce_scatter_sum, values, stream);
  detail::on_device(group, call, label, detail::Mode::blocking).wait();
}

template <Element T>
Work reduce_scatter_sum_async(const Group& group, std::span<const std::type_identity_t<T>> values,
                              std::span<T> shard, cudaStream_t stream, Label label = {}) {
  const auto call =
      detail::DeviceCall::into(shard, detail::DeviceKind::reduce_scatter_sum, values, stream);
  return detail::on_device(group, call, label, detail::Mode::async);
}

/// Sends the first `counts[0]` values to rank 0, and so on; empty `counts` make equal parts. Writes
/// what the ranks sent to this one to `result`, joined in rank order.
template <class T>
void alltoall(const Group& group, std::span<const std::type_identity_t<T>> values,
              std::span<T> result, std::span<const std::size_t> counts, cudaStream_t stream,
              Label label = {}) {
  const auto call =
      detail::DeviceCall::into(result, detail::DeviceKind::alltoall, values, stream, counts);
  detail::on_device(group, call, label, detail::Mode::blocking).wait();
}

template <class T>
Work alltoall_async(const Group& group, std::span<const std::type_identity_t<T>> values,
                    std::span<T> result, std::span<const std::size_t> counts, cudaStream_t stream,
                    Label label = {}) {
  const auto call =
      detail::DeviceCall::into(result, detail::DeviceKind::alltoall, values, stream, counts);
  return detail::on_device(group, call, label, detail::Mode::async);
}

/// Only the two ranks take part, as in <distinit/point_to_point.hpp>.
template <class T>
void send(const Group& group, std::span<T> values, int peer, cudaStream_t stream,
          Label label = {}) {
  const auto call = detail::DeviceCall{.kind = detail::DeviceKind::send,
                                       .values = detail::values_of(values),
                                       .stream = stream,
                                       .peer = peer};
  detail::on_device(group, call, label, detail::Mode::blocking).wait();
}

template <class T>
Work send_async(const Group& group, std::span<T> values, int peer, cudaStream_t stream,
                Label label = {}) {
  const auto call = detail::DeviceCall{.kind = detail::DeviceKind::send,
                                       .values = detail::values_of(values),
                                       .stream = stream,
                                       .peer = peer};
  return detail::on_device(group, call, label, detail::Mode::async);
}

template <class T>
void receive(const Group& group, std::span<T> values, int peer, cudaStream_t stream,
             Label label = {}) {
  const auto call = detail::DeviceCall::in_place(detail::DeviceKind::receive, values, stream, peer);
  detail::on_device(group, call, label, detail::Mode::blocking).wait();
}

template <class T>
Work receive_async(const Group& group, std::span<T> values, int peer, cudaStream_t stream,
                   Label label = {}) {
  const auto call = detail::DeviceCall::in_place(detail::DeviceKind::receive, values, stream, peer);
  return detail::on_device(group, call, label, detail::Mode::async);
}

}  // namespace distinit::cuda
