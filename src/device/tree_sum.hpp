#pragma once

#include <atomic>
#include <distinit/detail/device.hpp>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/link.hpp"
#include "device/partials.hpp"
#include "device/stream_order.hpp"
#include "reduce/leaf_ledger.hpp"
#include "reduce/reducer.hpp"

namespace distinit::detail::device {

/// Elements on the rank's GPU, or in host memory on a rank that has none.
template <class Void>
struct Span {
  Void* data = nullptr;
  std::size_t elements = 0;

  [[nodiscard]] std::size_t size() const noexcept { return elements; }
};

/// An input that has its number of elements but no data stands for zeros.
using Input = Span<const void>;
using Output = Span<void>;

/// A `cuda::TreeSum` of any type. It takes one span for each of its sizes.
class TreeSum : public std::enable_shared_from_this<TreeSum> {
 public:
  /// Collective. Takes all the memory that it needs.
  TreeSum(const Group& group, DType dtype, int leaves, std::span<const std::size_t> sizes,
          Label label);
  TreeSum(const TreeSum&) = delete;
  TreeSum& operator=(const TreeSum&) = delete;
  ~TreeSum();

  [[nodiscard]] LeafRange own_leaves() const noexcept { return ledger_.own_leaves(); }
  [[nodiscard]] std::span<const std::size_t> sizes() const noexcept { return ledger_.sizes(); }

  void add(int leaf, std::span<const Input> tensors, Stream stream);
  /// Returns once the leaves so far have been read.
  void wait_for_leaves();
  Work finish(std::span<const Output> totals, Stream stream, Mode mode);
  Work finish_scatter(Destination shard, Stream stream, Mode mode);
  void reset() noexcept;

 private:
  /// Elements of the total, from `first` on in its bucket, and where the caller wants them.
  struct Delivery {
    std::size_t first;
    std::size_t elements;
    Address to;
  };
  struct Request {
    Failure failure;
    std::vector<Delivery> deliveries;
    /// For shards: where each rank's starts in the bucket, and where the last ends.
    std::vector<std::size_t> bounds;
  };

  Task connect(const Call& call);
  void take_memory();
  void refuse_while_finishing(std::string_view kind) const;
  void deliver_shard(Request& request, Destination shard) const;
  Work start(std::string_view kind, Request request, Stream stream, Mode mode);
  Task run(std::shared_ptr<void> hold, const Call& call, Request request);
  [[nodiscard]] Plan plan_for(const Request& request, Scratch& scratch) const;
  Task by_host(const Request& request);

  Group group_;
  DType dtype_;
  int leaves_;
  LeafLedger ledger_;
  std::vector<std::size_t> tensors_;
  Buckets buckets_;
  DevicePartials partials_;
  std::atomic<bool> is_finishing_ = false;

  const OwnGpu* gpu_ = nullptr;
  std::optional<StreamOrder> order_;
  Memory memory_;
  /// Where the totals of several tensors are made.
  Address totals_ = 0;
  /// For a group that NCCL cannot serve.
  std::optional<Reducer> host_reducer_;
};

}  // namespace distinit::detail::device
