#pragma once

#include <functional>

#include "device/gpu.hpp"
#include "reduce/any_sharded_sum.hpp"

namespace distinit::detail::device {

/// A `cuda::ShardedSum` of any element type. Its shards travel in an alltoall on device memory, and
/// each merge is one kernel launch on the caller's stream. A rank without a GPU takes part too: it
/// passes host memory, and adds on the CPU.
class ShardedSum final : public AnyShardedSum {
 public:
  /// Allocates device memory from a framework, which frees it in the order of the rounds' stream.
  using Allocate = std::function<std::shared_ptr<void>(std::size_t bytes)>;

  /// With `allocate`, all rounds must use one stream, and the host does not wait for the GPU.
  /// Without it, the memory comes from CUDA's pool, and `add_round` returns when the round has
  /// finished.
  ShardedSum(const Group& group, DType dtype, int leaves, std::size_t elements, Label label,
             Allocate allocate = {})
      : AnyShardedSum(group, dtype, leaves, elements, label), allocate_(std::move(allocate)) {}

 private:
  std::string memory_problem(const Values& values, const Values& shard) override;
  std::shared_ptr<void> allocate(std::size_t bytes) override;
  void exchange(const Values& values, std::span<const std::size_t> counts,
                std::span<std::byte> received, Stream stream) override;
  void merge(const Merge& merge, const Addition& addition, Stream stream) override;
  void wait_for_merges(Stream stream) override;

  Allocate allocate_;
  /// Set by `memory_problem`, with which each round begins.
  const OwnGpu* gpu_ = nullptr;
};

}  // namespace distinit::detail::device
