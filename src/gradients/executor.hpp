#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "gradients/early_sum.hpp"
#include "reduce/layout.hpp"
#include "reduce/tree.hpp"

namespace distinit::detail {

/// What a `GradientReducer` shares with its executors.
struct GradientSumInfo {
  GradientSumInfo(const Group& ranks, int leaf_count, bool wants_overlap, Label name);

  /// The result refers to this object and to `arguments`.
  [[nodiscard]] Call call(std::string_view arguments) const;
  /// The arguments of the call that sums the gradients. They differ if the ranks' layouts do.
  [[nodiscard]] std::string describe() const;

  Group group;
  int leaves;
  LeafSpan own_leaves;
  bool overlap;
  StoredLabel label;
  SumLayout layout;
};

/// The part of a gradient sum that differs between host memory and a GPU.
///
/// `GradientReducer` decides what happens and when. An executor owns the memory, runs the additions
/// and hashes, and moves the data between ranks. The host does each piece of work at once; a GPU
/// collects the work, and queues it on the framework's `stream` in few launches. The reducer makes
/// one call at a time. An `index` is a gradient's number in the layout, and null values mean zeros.
class GradientExecutor {
 public:
  /// Allocates device memory from the framework, for work on its current stream. It throws
  /// `std::bad_alloc` if there is no room.
  using Allocate = std::function<std::shared_ptr<void>(std::size_t bytes, bool for_totals)>;

  virtual ~GradientExecutor() = default;

  [[nodiscard]] virtual Packing packing() const = 0;
  /// Whether the program has asked for overlap, and this executor has any waiting to hide.
  [[nodiscard]] virtual bool overlaps() const = 0;

  /// The group whose route carries the data. It is null for host memory.
  [[nodiscard]] virtual const Group* gpu_group() const { return nullptr; }

  /// The memory of the partial sums, besides the totals.
  [[nodiscard]] virtual std::size_t stack_bytes() const = 0;
  /// Allocates the step's memory, unless it has that from the previous step.
  virtual void prepare(bool has_new_layout, const Allocate& allocate) = 0;
  /// Collective if the layout is new and `are_layouts_equal` on all ranks.
  virtual void begin_step(bool are_layouts_equal, void* stream) = 0;

  /// Throws if this executor cannot read these gradients.
  virtual void require_accessible(std::span<const void* const> /*gradients*/) const {}
  /// Adds one gradient of `leaf` to the rank's partial sums, at the latest by the next `flush`.
  virtual void add(int leaf, std::size_t index, const void* values, void* stream) = 0;
  virtual void flush() {}

  /// Collective. Sums these ranges of the ranks' partial sums into the totals. On a GPU, only
  /// `stream` waits for the result.
  virtual void sum(std::span<const SumLayout::Range> ranges, void* stream) = 0;
  /// Returns each gradient's total, by index. A total is not overwritten while anyone holds it.
  [[nodiscard]] virtual std::vector<std::shared_ptr<void>> lend_totals() = 0;

  // The remaining members serve overlap.

  /// Collective. Starts to sum all buckets into the totals, and does not wait.
  [[nodiscard]] virtual std::unique_ptr<EarlySum> start_early_sum(const Call& call) = 0;
  /// Waits for `sum`, all of whose input has been released. On a GPU, only `stream` waits.
  virtual void end_early_sum(EarlySum& sum, void* stream) = 0;
  /// Lets `sum` read the first `ready` gradients of the layout's order, which have been added.
  virtual void release(EarlySum& sum, std::size_t ready, void* stream) = 0;
  /// Adds a gradient of the rank's last leaf, remembers its hash, and then calls `release`.
  virtual void send(EarlySum& sum, std::size_t index, const void* values, std::size_t ready,
                    void* stream) = 0;
  /// Hashes the gradients that were `sent` once more. `gradients` holds all of them, by index.
  virtual void hash_again(std::span<const std::size_t> sent, std::span<const void* const> gradients,
                          void* stream) = 0;
  /// By index. An entry is not zero if that gradient's two hashes differ.
  [[nodiscard]] virtual std::span<const std::uint64_t> hash_differences() = 0;
};

/// `info` must outlive the executor.
[[nodiscard]] std::unique_ptr<GradientExecutor> make_host_executor(const GradientSumInfo& info);
/// Collective. Returns null, after a warning, if NCCL cannot serve the group.
[[nodiscard]] std::unique_ptr<GradientExecutor> make_device_executor(const GradientSumInfo& info);

}  // namespace distinit::detail
