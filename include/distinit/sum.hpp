#pragma once

#include <cstddef>
#include <distinit/context.hpp>
#include <distinit/dtype.hpp>
#include <distinit/label.hpp>
#include <memory>
#include <ranges>
#include <span>

// Two sums of one size would pass for each other, so without a name all ranks must reach a sum
// (or make a TreeSum) on the same source line. To sum from different branches, give both one name.

namespace distinit {

using LeafRange = std::ranges::iota_view<int, int>;

/// The consecutive leaves, out of `leaves`, that this rank computes. There may be none.
[[nodiscard]] LeafRange leaves_of(const Context& dist, int leaves);

/// Adds a fixed number of leaves (micro-batches) in one fixed tree, so that the total has the same
/// bits on any number of ranks. 16-bit floats add as float32 and round once. A NaN in the total is
/// the canonical quiet NaN. Holds O(log leaves) buffers, and can be used again after `finish`.
template <Summable T>
class TreeSum {
 public:
  /// A sum of buffers of `elements` values. Does not communicate.
  TreeSum(const Context& dist, int leaves, std::size_t elements, Label label = {});

  /// A sum of lists of tensors, which have these numbers of elements.
  TreeSum(const Context& dist, int leaves, std::span<const std::size_t> sizes, Label label = {});

  TreeSum(TreeSum&&) noexcept;
  TreeSum& operator=(TreeSum&&) noexcept;
  ~TreeSum();

  [[nodiscard]] LeafRange my_leaves() const noexcept;

  /// Takes the next of `my_leaves()`; `values` can be reused at once. Does not communicate. Throws,
  /// and changes nothing, if the leaf is out of order or of the wrong size.
  void add(int leaf, std::span<const T> values);

  /// The same for a list. An empty span stands for a tensor of zeros.
  void add(int leaf, std::span<const std::span<const T>> tensors);

  /// Collective. Writes the total of all leaves on every rank. If a leaf is missing or `total` has
  /// the wrong size on any rank, all throw and keep what was added.
  void finish(std::span<T> total);
  void finish(std::span<const std::span<T>> totals);

  /// Drops the leaves added since the last `finish`.
  void reset() noexcept;

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Collective. Sums in place, with rank r as leaf r of the tree. The bits do not depend on hosts or
/// placement, but they do depend on the number of ranks.
void allreduce_sum(const Context& dist, std::span<float> values, Label label = {});
void allreduce_sum(const Context& dist, std::span<double> values, Label label = {});
void allreduce_sum(const Context& dist, std::span<Float16> values, Label label = {});
void allreduce_sum(const Context& dist, std::span<BFloat16> values, Label label = {});

/// Collective. The sum of all ranks' values as if computed exactly and rounded once to nearest, so
/// it does not depend on how they are split or ordered. Ranks may pass any number of values.
[[nodiscard]] double exact_sum(const Context& dist, std::span<const double> values,
                               Label label = {});
[[nodiscard]] double exact_sum(const Context& dist, std::span<const float> values,
                               Label label = {});

}  // namespace distinit
