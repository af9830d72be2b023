#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstddef>
#include <distinit/context.hpp>
#include <distinit/cuda_collectives.hpp>
#include <distinit/dtype.hpp>
#include <distinit/label.hpp>
#include <distinit/sum.hpp>
#include <distinit/tensor_view.hpp>
#include <memory>
#include <span>
#include <vector>

// Link distinit::cuda. Ranks without a GPU make the same calls, with host memory, and CUDA is never
// started for them. Sums and communicators use the rank's first GPU.

namespace distinit::detail::device {
struct Communicator;
class TreeSum;
}  // namespace distinit::detail::device

namespace distinit::cuda {

/// The number by which CUDA knows `dist.gpus()[index]`, found by its UUID. Starts CUDA, but makes
/// no context. Throws if the rank has no such GPU, or CUDA does not show it.
[[nodiscard]] int device(const Context& dist, int index = 0);

/// Makes `dist.gpus()[index]` the calling thread's device: call it first in each thread that uses
/// CUDA. The first call for a GPU applies the memory options to its pool. Does nothing on a rank
/// without GPUs.
void bind_thread(const Context& dist, int index = 0);

/// A non-blocking NCCL communicator, which distinit ends with the job.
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

  // If NCCL or CUDA fails in these two, or they wait past `collective_timeout`, they abort the
  // communicator and throw, as do the other ranks when they next wait. The job cannot go on.

  /// Takes the result of an NCCL call, and returns once the call's work is on its stream.
  void check(ncclResult_t result) const;
  /// Like `cudaStreamSynchronize`, but it notices NCCL's asynchronous errors.
  void synchronize(cudaStream_t stream) const;

 private:
  detail::device::Communicator* comm_;
};

/// The communicator of all ranks that have a GPU. The first call is collective, for ranks without
/// one too, and throws on all if ranks share a GPU or differ in NCCL's version or settings.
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

  TreeSum(TreeSum&&) noexcept;
  TreeSum& operator=(TreeSum&&) noexcept;
  ~TreeSum();

  [[nodiscard]] LeafRange my_leaves() const noexcept;

  /// Queues the next of `my_leaves()` on `stream`, whose later work may reuse `values`. Does not
  /// communicate. Throws, and changes nothing, if the leaf is out of order, of the wrong size or
  /// not on this rank's GPU.
  void add(int leaf, std::span<const T> values, cudaStream_t stream);

  /// The same for a list, which is itself in host memory. An empty span stands for zeros.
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

/// Collective. `distinit::allreduce_sum` for device memory, with the same bits. Runs after
/// `stream`'s earlier work, and returns when the total is there.
void allreduce_sum(const Context& group, std::span<float> values, cudaStream_t stream,
                   Label label = {});
void allreduce_sum(const Context& group, std::span<double> values, cudaStream_t stream,
                   Label label = {});
void allreduce_sum(const Context& group, std::span<Float16> values, cudaStream_t stream,
                   Label label = {});
void allreduce_sum(const Context& group, std::span<BFloat16> values, cudaStream_t stream,
                   Label label = {});

/// Device tensors copied to pinned host memory, where `Audit` can hash them:
///
///     audit.replicated(step, "weights", cuda::HostCopy(dist, weights, stream).tensors());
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

}  // namespace distinit::cuda
