#pragma once

#include <distinit/detail/device.hpp>
#include <optional>
#include <span>
#include <vector>

#include "device/plan_runner.hpp"
#include "device/stream_order.hpp"
#include "reduce/any_tree_sum.hpp"
#include "reduce/reducer.hpp"

namespace distinit::detail::device {

/// A `cuda::TreeSum` of any element type, whose partial sums lie on the rank's GPU.
///
/// Each leaf is one kernel launch on the caller's stream. `finish` sends the partial sums by NCCL,
/// or through host memory if NCCL cannot serve the group. A rank without a GPU takes part too: it
/// passes host memory, and adds its leaves on the CPU.
class TreeSum final : public AnyTreeSum {
 public:
  /// Collective. Allocates all the memory that the sum needs.
  TreeSum(const Group& group, DType dtype, int leaves, std::span<const std::size_t> sizes,
          Label label);
  ~TreeSum() override;

  /// Returns once the GPU has read all leaves that were added so far.
  void wait_for_leaves();
  Work finish_scatter(Destination shard, Stream stream, Mode mode);

 private:
  /// A part of the total, which starts at element `first` of the bucket, and where it must go.
  struct Output {
    std::size_t first;
    std::size_t elements;
    Address to;
  };
  /// What one call of `finish` or `finish_scatter` asks for.
  struct Request {
    Failure failure;
    std::vector<Output> outputs;
    /// Only for a scatter: where each rank's shard starts in the bucket, and where the last ends.
    std::vector<std::size_t> bounds;
  };

  void add_leaf(int leaf, Stream stream) override;
  Work start_finish(const Call& call, Mode mode, Stream stream) override;

  void allocate();
  void require_accessible_tensors(std::string_view what) const;
  void request_shard(Request& request, Destination shard) const;
  /// `describe` fills in the request. If it throws, the call fails on all ranks.
  Work start_request(const Call& call, Mode mode, Stream stream,
                     const std::function<void(Request&)>& describe);
  Task run(Channel& channel, const Call& call, Request request);
  [[nodiscard]] SumLayout::Range bucket() const;
  [[nodiscard]] Plan plan_for(const Request& request, Scratch& scratch) const;
  Task sum_through_host(const Request& request);

  const OwnGpu* gpu_ = nullptr;
  std::optional<StreamOrder> order_;
  Memory memory_;
  /// The buffer in which the totals of several tensors are computed, before they are copied out.
  Address totals_ = 0;
  /// Set once a sum has gone through the host.
  std::optional<Reducer> host_reducer_;
};

}  // namespace distinit::detail::device
