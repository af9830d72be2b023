#pragma once

#include "reduce/any_tree_sum.hpp"
#include "reduce/reducer.hpp"
#include "support/buffer.hpp"

namespace distinit::detail {

/// A `TreeSum` in host memory. Its tensors lie end to end without padding. It takes its memory at
/// the first leaf, and allocates nothing in later steps.
class HostTreeSum final : public AnyTreeSum {
 public:
  HostTreeSum(const Group& group, DType dtype, int leaves, std::span<const std::size_t> sizes,
              Label label);

  Work finish_scatter(Result shard, Mode mode);

 private:
  void add_leaf(int leaf, void* stream) override;
  Work start_finish(const Call& call, Mode mode, void* stream) override;

  /// Allocates the stack's memory if necessary, and returns the buffer at the bottom of the stack.
  std::byte* reserve_memory();
  Task sum_totals(Channel& channel, const Call& call);
  [[nodiscard]] bool is_summed_directly(const Tensor& total) const;

  Reduction reduction_;
  Reducer reducer_;
  Buffer memory_;
  std::byte* bottom_ = nullptr;
};

}  // namespace distinit::detail
