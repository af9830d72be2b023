#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradients/arrival_tracker.hpp"
#include "gradients/executor.hpp"

namespace distinit::detail {

/// Sums a model's gradients over a fixed number of leaves (micro-batches), in the tree of
/// `TreeSum`. A step calls the public members in the order in which they are declared, or `abandon`
/// if it ends early. The work runs on a `GradientExecutor` for host memory or for GPUs. A `stream`
/// is the framework's current CUDA stream, which the host ignores.
///
/// With overlap, the gradients of a rank's last leaf are sent while the backward pass still runs.
/// Nobody can know at that time whether a gradient is final. So it is hashed when it is sent and
/// again when the leaf ends, and it is summed a second time if it has changed on any rank. Each
/// element is added in the same tree in either case, so timing never affects the bits.
class GradientReducer {
 public:
  /// Does not communicate.
  GradientReducer(const Group& group, int leaves, bool overlap, Label label);

  /// Collective. Returns true if all ranks sum on their GPUs from now on, and false if all use host
  /// memory. `fallback_reason` says why this rank cannot use its GPU, or is empty. If a GPU goes
  /// unused, the first rank that has a reason logs it as a warning.
  [[nodiscard]] bool choose_gpus(std::string fallback_reason);
  /// Whether `choose_gpus` may yet give another answer. It is the same on all ranks.
  [[nodiscard]] bool may_use_gpus() const { return may_use_gpus_; }
  /// The group whose NCCL communicator carries the sum, or null if that runs in host memory.
  [[nodiscard]] const Group* gpu_group() const { return executor_->gpu_group(); }

  /// Allocates the step's memory, after waiting for any sum that an abandoned step left running.
  /// It throws on this rank alone.
  void prepare(std::span<const GradientForm> forms, const GradientExecutor::Allocate& allocate);
  /// Whether data travels before `finish`. The caller must then compare the ranks' `layout_hash`,
  /// as it must on GPUs.
  [[nodiscard]] bool overlaps() const { return executor_->overlaps(); }
  [[nodiscard]] std::uint64_t layout_hash() const;
  /// Collective. Only a step with a new layout on GPUs waits for the other ranks.
  void begin(bool are_layouts_equal, void* stream);

  /// Returns whether this leaf's gradients should be offered as they arrive.
  [[nodiscard]] bool begin_leaf(int leaf);
  /// Reports that autograd has written gradient number `index`. Any thread may call this. On a GPU,
  /// `values` must stay valid until `finish` has returned.
  void offer(std::size_t index, const void* values, void* stream);
  /// A null gradient means zeros. The last leaf's must stay valid until `finish` has returned.
  void end_leaf(int leaf, std::span<const void* const> gradients, void* stream);

  /// Call this after the last leaf. Returns whether this rank's gradients have arrived in another
  /// order than in the previous step, or have changed after they were sent.
  [[nodiscard]] bool end_leaves();
  /// Collective. `has_any_surprise` says whether `end_leaves` has returned true on any rank.
  /// Returns the totals, which are not overwritten while anyone holds them. On a GPU, they are
  /// ready in the order of `stream`.
  [[nodiscard]] std::vector<std::shared_ptr<void>> finish(bool has_any_surprise, void* stream);

  /// Never blocks. All ranks must abandon the step, since some of its data may have been sent.
  void abandon() noexcept;

 private:
  [[nodiscard]] bool all_can_use_gpus(std::string fallback_reason);
  void end_overlapped_leaf(std::span<const void* const> gradients, void* stream);
  [[nodiscard]] std::vector<std::shared_ptr<void>> finish_after_surprise(void* stream);
  [[noreturn]] void refuse_memory() const;

  GradientSumInfo info_;
  std::unique_ptr<GradientExecutor> on_host_;
  std::unique_ptr<GradientExecutor> on_gpus_;
  /// The executor of this step, and the one for which the layout was made.
  GradientExecutor* executor_;
  const GradientExecutor* layout_owner_ = nullptr;
  /// Once this is false it stays false on all ranks, and `choose_gpus` no longer communicates.
  bool may_use_gpus_ = true;

  /// Protects the state of a leaf from autograd's threads.
  std::mutex mutex_;
  bool takes_offers_ = false;

  // The remaining members serve overlap.
  std::unique_ptr<EarlySum> early_sum_;
  ArrivalTracker arrivals_;
  /// This rank's `arrivals_.positions()` when the layout was last sorted; empty if it was not.
  std::vector<std::uint32_t> sorted_positions_;
  /// The indices of the gradients that were sent early in this step.
  std::vector<std::size_t> sent_;
  /// How many gradients at the start of the layout's order have been added.
  std::size_t ready_ = 0;
  /// The last leaf's gradients, for adding a changed gradient again.
  std::vector<const void*> last_gradients_;
};

}  // namespace distinit::detail
