#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "reduce/layout.hpp"
#include "reduce/partial.hpp"

namespace distinit::detail {

/// The partial sums of the leaves (micro-batches) that one rank adds up before it communicates.
///
/// The stack works like a binary counter. It holds one partial sum for each complete subtree, and a
/// new leaf is merged with the subtrees that it completes, so it needs O(log leaves) buffers.
/// This class only computes addresses, and never touches the memory. An executor runs the merges
/// that it describes: `add_on_host` on the CPU, or `device::launch` on a GPU.
class LeafStack {
 public:
  /// Which partial sum lies in the buffer of totals, to save a buffer of its own.
  enum class InTotals {
    none,
    /// The bottom of the stack. The layout must widen its tensors.
    first,
    /// The partial sum that includes the rank's last leaf, if it has the totals' type. That leaf
    /// then overwrites no earlier partial sum, so its tensors can be added a second time.
    last,
  };

  /// The tree has `leaves`, of which this rank adds `own`. `layout` must outlive the stack.
  LeafStack(const SumLayout& layout, int leaves, LeafSpan own, InTotals in_totals);

  [[nodiscard]] const SumLayout& layout() const { return *layout_; }

  /// The memory that the stack needs in addition to the totals.
  [[nodiscard]] std::size_t bytes() const;
  /// Gives the stack that memory, and the buffer of totals.
  void place(Address memory, Address totals);

  /// The merge that adds one tensor of `leaf`. Null `values` mean zeros.
  [[nodiscard]] Merge merge_for(int leaf, std::size_t tensor, const void* values) const;
  /// What the ranks must reduce for `range`, once this rank has added all its leaves.
  [[nodiscard]] Segment segment_of(const SumLayout::Range& range) const;

  // In a layout that widens, a tensor has the same offset in every buffer. So the host needs only
  // the starts of the buffers, which these two return without allocating.

  /// The earlier partial sums that `leaf` is merged with, and the result. Valid until the next
  /// call.
  [[nodiscard]] const Merge& host_merge_for(int leaf);
  /// The partial sums after the last leaf.
  [[nodiscard]] std::span<const std::byte* const> host_partials() const { return host_partials_; }

 private:
  [[nodiscard]] bool last_fits_totals(DType dtype) const;
  [[nodiscard]] std::size_t buffer_bytes() const;
  /// Sets the result of `merge`, and its inputs other than the leaf itself.
  void find_partials(int leaf, const SumLayout::Range& range, Merge& merge) const;
  /// `depth` is the position of `subtree` on the stack.
  [[nodiscard]] Partial partial_of(const SumLayout::Range& range, LeafSpan subtree,
                                   std::size_t depth) const;

  const SumLayout* layout_;
  int leaves_;
  LeafSpan own_leaves_;
  InTotals in_totals_;
  /// The subtrees that are on the stack after the last leaf.
  std::vector<LeafSpan> final_subtrees_;
  /// The greatest height of the stack before the last leaf is added.
  std::size_t greatest_height_ = 0;
  /// The buffer that receives the last leaf's partial sum, unless that lies in the totals.
  std::size_t last_buffer_ = 0;

  Address memory_ = 0;
  Address totals_ = 0;
  Merge host_merge_{};
  /// The leaf that `host_merge_` describes, or -1.
  int host_merge_leaf_ = -1;
  std::vector<const std::byte*> host_partials_;
};

}  // namespace distinit::detail
