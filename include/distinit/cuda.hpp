#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <distinit/audit.hpp>
#include <distinit/context.hpp>
#include <distinit/cuda_collectives.hpp>
#include <distinit/detail/gpu_audit.hpp>
#include <distinit/dtype.hpp>
#include <distinit/label.hpp>
#include <distinit/sharded_sum.hpp>
#include <distinit/sum.hpp>
#include <distinit/tensor_view.hpp>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

// To use this header, link `distinit::cuda`. Sums and communicators use the rank's first GPU. A
// rank without a GPU makes the same calls with host memory, and never starts CUDA.

namespace distinit::detail::device {
struct Communicator;
class TreeSum;
}  // namespace distinit::detail::device

namespace distinit::cuda {

/// CUDA's device number for `dist.gpus()[index]`, found by the GPU's UUID. Starts CUDA, but creates
/// no CUDA context. Throws if the rank has no such GPU, or if CUDA does not show it.
[[nodiscard]] int device(const Context& dist, int index = 0);

/// Makes `dist.gpus()[index]` the calling thread's device: call it first in each thread that uses
/// CUDA. The first call for a GPU applies the memory options to its pool. Does nothing on a rank
/// without GPUs.
void bind_thread(const Context& dist, int index = 0);

/// An NCCL communicator for your own NCCL calls. It is in NCCL's non-blocking mode, so pass each
/// call's result to `check`. distinit destroys it when the job ends.
class Communicator {
 public:
  explicit Communicator(detail::device::Communicator& comm) noexcept : comm_(&comm) {}

  /// Null on a rank without a GPU, and after a failure.
  [[nodiscard]] ncclComm_t handle() const noexcept;
  /// NCCL's number for this rank, or -1 if it has no GPU.
  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  /// The job's rank for each of NCCL's, ascending.
  [[nodiscard]] DISTINIT_VECTOR_ABI const std::vector<int>& members() const noexcept;

  // The next two functions abort the communicator and throw if NCCL or CUDA fails, or if they wait
  // longer than `collective_timeout`. The other ranks throw when they next wait, and the job cannot
  // go on.

  /// Takes the result of an NCCL call, and returns once the call's work is on its stream.
  void check(ncclResult_t result) const;
  /// Like `cudaStreamSynchronize`, but it notices NCCL's asynchronous errors.
  void synchronize(cudaStream_t stream) const;

 private:
  detail::device::Communicator* comm_;
};

/// The communicator of all ranks that have a GPU. The first call is collective, and ranks without a
/// GPU make it too. It throws on all ranks if ranks share a GPU, or differ in NCCL's version or
/// settings.
[[nodiscard]] Communicator world_communicator(const Context& dist);

/// The same for the ranks of this host. The first call is collective for the whole job.
[[nodiscard]] Communicator host_communicator(const Context& dist);

/// `distinit::TreeSum` for device memory, with the same bits. The partial sums stay on the GPU and
/// travel by NCCL. If any rank of the group has no GPU of its own, they go through the host.
template <Summable T>
class TreeSum {
 public:
  /// Collective. A sum of buffers of `elements` values.
  TreeSum(const Group& group, int leaves, std::size_t elements, Label label = {});

  /// Collective. A sum of lists of tensors, which have these numbers of elements.
  TreeSum(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label = {});

  TreeSum(TreeSum&&) noexcept = default;
  TreeSum& operator=(TreeSum&&) noexcept = default;

  [[nodiscard]] LeafRange my_leaves() const noexcept;

  /// Queues the addition of the next of `my_leaves()` on `stream`. Later work on that stream may
  /// reuse `values`. Does not communicate. Throws, and changes nothing, if the leaf is out of
  /// order, has the wrong size or is not on this rank's GPU.
  void add(int leaf, std::span<const T> values, cudaStream_t stream);

  /// The same for a list of tensors. The list itself is in host memory. An empty span stands for a
  /// tensor of zeros.
  void add(int leaf, std::span<const std::span<const T>> tensors, cudaStream_t stream);

  /// Collective. Writes the total after `stream`'s earlier work, and returns when it is there. If a
  /// leaf is missing or `total` does not fit on any rank, all throw and keep what was added.
  void finish(std::span<T> total, cudaStream_t stream);
  void finish(std::span<const std::span<T>> totals, cudaStream_t stream);

  /// Starts `finish`. Until it has finished, `add` throws and `reset` does nothing.
  Work finish_async(std::span<T> total, cudaStream_t stream);
  Work finish_async(std::span<const std::span<T>> totals, cudaStream_t stream);

  /// Collective. Writes only this rank's shard of the total, as `reduce_scatter_sum` does. A list
  /// of tensors counts as one, end to end.
  void finish_scatter(std::span<T> shard, cudaStream_t stream);
  Work finish_scatter_async(std::span<T> shard, cudaStream_t stream);

  /// Drops the leaves added since the last `finish`.
  void reset() noexcept;

 private:
  std::shared_ptr<detail::device::TreeSum> sum_;
};

/// `distinit::ShardedSum` for device memory, with the same bits. The shards travel as those of
/// `cuda::alltoall` do, and are added on the GPU.
template <Summable T>
class ShardedSum {
 public:
  /// A sum of buffers of `elements` values. Does not communicate.
  ShardedSum(const Group& group, int leaves, std::size_t elements, Label label = {});

  ShardedSum(ShardedSum&&) noexcept = default;
  ShardedSum& operator=(ShardedSum&&) noexcept = default;

  [[nodiscard]] int rounds() const noexcept;
  [[nodiscard]] std::optional<int> my_leaf(int round) const noexcept;
  [[nodiscard]] Shard my_shard() const noexcept;

  /// Collective. Runs after `stream`'s earlier work, and returns when `shard` has been written.
  void add_round(int round, std::span<const T> values, std::span<SumOf<T>> shard,
                 cudaStream_t stream);

 private:
  std::shared_ptr<detail::AnyShardedSum> sum_;
};

/// Collective. `distinit::allreduce_sum` for device memory, with the same bits. `values` is a span
/// of floats or a `{pointer, count}`. Runs after `stream`'s earlier work, and returns when the
/// total has been written.
inline void allreduce_sum(const Group& group, detail::Summands values, cudaStream_t stream,
                          Label label = {}) {
  const detail::DeviceCall call{detail::DeviceKind::allreduce, values, stream};
  detail::on_device(group, call, label, detail::Mode::blocking).wait();
}

/// Device tensors copied to pinned host memory, where `Audit` can hash them:
///
///     audit.record(step, "logits", leaf, cuda::HostCopy(dist, logits, stream).tensors());
class HostCopy {
 public:
  /// Copies after `stream`'s earlier work, and waits for it. Does not communicate.
  HostCopy(const Context& dist, std::span<const TensorView> tensors, cudaStream_t stream);

  template <ElementRange Range>
  HostCopy(const Context& dist, const Range& values, cudaStream_t stream)
      : HostCopy(dist, std::vector{view_of("", values)}, stream) {}

  /// Valid as long as this object.
  [[nodiscard]] std::span<const TensorView> tensors() const noexcept { return tensors_; }

 private:
  std::shared_ptr<std::byte> bytes_;
  std::vector<TensorView> tensors_;
};

/// Collective. `Audit::replicated` for device memory, after `stream`'s earlier work. The GPUs
/// compare hashes of their own. The tensors are copied to the host only for a trace, or to describe
/// a difference or the first NaN.
inline void audit_replicated(Audit& audit, std::int64_t step, std::string_view name,
                             std::span<const TensorView> tensors, cudaStream_t stream) {
  if (detail::audit_on_gpus(audit.group(), step, name, tensors, stream)) return;
  audit.replicated(step, name, HostCopy(Context(audit.group().job()), tensors, stream).tensors());
}

template <ElementRange Range>
void audit_replicated(Audit& audit, std::int64_t step, std::string_view name, const Range& values,
                      cudaStream_t stream) {
  const TensorView tensor = view_of("", values);
  audit_replicated(audit, step, name, std::span(&tensor, 1), stream);
}

}  // namespace distinit::cuda
