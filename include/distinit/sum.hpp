#pragma once

#include <cstddef>
#include <distinit/context.hpp>
#include <distinit/detail/core.hpp>
#include <distinit/dtype.hpp>
#include <distinit/label.hpp>
#include <distinit/op.hpp>
#include <distinit/work.hpp>
#include <memory>
#include <ranges>
#include <span>
#include <vector>

// Two sums of the same size could be mistaken for each other. So all ranks must call an unnamed
// reduction, or construct an unnamed `TreeSum`, on the same source line. To sum from different
// branches, give both calls the same name.

namespace distinit {

namespace detail {
class HostTreeSum;
}

using LeafRange = std::ranges::iota_view<int, int>;

/// The consecutive leaves, out of `leaves`, that this rank computes. There may be none.
[[nodiscard]] LeafRange leaves_of(const Group& group, int leaves);

/// Adds a fixed number of leaves (micro-batches) in a fixed binary tree, so that the total has the
/// same bits on any number of ranks. Each rank adds `my_leaves()` in order, and then all ranks call
/// `finish`. After that the object can be used for the next step.
///
/// 16-bit floats are added as float32, and rounded once. A NaN in the total is the canonical quiet
/// NaN. The object holds O(log leaves) buffers.
template <Summable T>
class TreeSum {
 public:
  /// A sum of buffers of `elements` values. Does not communicate.
  TreeSum(const Group& group, int leaves, std::size_t elements, Label label = {});

  /// A sum of lists of tensors, which have these numbers of elements.
  TreeSum(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label = {});

  TreeSum(TreeSum&&) noexcept = default;
  TreeSum& operator=(TreeSum&&) noexcept = default;

  /// The leaves that this rank computes. There may be none.
  [[nodiscard]] LeafRange my_leaves() const noexcept;

  /// Adds the next of `my_leaves()`. You can reuse `values` at once. Does not communicate. Throws,
  /// and changes nothing, if the leaf is out of order or has the wrong size.
  void add(int leaf, std::span<const T> values);

  /// The same for a list. An empty span stands for a tensor of zeros.
  void add(int leaf, std::span<const std::span<const T>> tensors);

  /// Collective. Writes the total of all leaves on every rank. If a leaf is missing or `total` has
  /// the wrong size on any rank, all throw and keep what was added.
  void finish(std::span<T> total);
  void finish(std::span<const std::span<T>> totals);

  /// Starts `finish`. Until the `Work` has finished, `add` and `finish` throw, and `reset` does
  /// nothing.
  Work finish_async(std::span<T> total);
  Work finish_async(std::span<const std::span<T>> totals);

  /// Collective. As `finish`, but sets `shard` to this rank's part of the total alone, as
  /// `reduce_scatter_sum` divides it. A list of tensors counts as one buffer, end to end.
  void finish_scatter(std::vector<T>& shard);
  Work finish_scatter_async(std::vector<T>& shard);

  /// Drops the leaves added since the last `finish`.
  void reset() noexcept;

 private:
  std::shared_ptr<detail::HostTreeSum> sum_;
};

/// Collective. Reduces in place, in the order of `TreeSum`'s tree with rank r as leaf r. The bits
/// do not depend on hosts or placement, but they do depend on the number of ranks.
template <detail::WritableValues Range>
  requires Element<std::ranges::range_value_t<Range>>
void allreduce(const Group& group, Range&& values, Op op = Op::sum, Label label = {}) {
  detail::allreduce(group, detail::values_of(values), op, label, detail::Mode::blocking).wait();
}

template <detail::WritableValues Range>
  requires Element<std::ranges::range_value_t<Range>>
Work allreduce_async(const Group& group, Range&& values, Op op = Op::sum, Label label = {}) {
  return detail::allreduce(group, detail::values_of(values), op, label, detail::Mode::async);
}

/// Collective. The same as `allreduce` with `Op::sum`, for a range of floats or for a
/// `{pointer, count}`.
inline void allreduce_sum(const Group& group, detail::Summands values, Label label = {}) {
  detail::allreduce(group, values, Op::sum, label, detail::Mode::blocking).wait();
}

/// Collective. Sets `shard` to this rank's part of the sum, with the bits that `allreduce` gives
/// there. The shards are contiguous and in rank order, and the first `count % size` ranks have one
/// element more than the rest.
template <detail::ValueRange Range>
  requires Element<std::ranges::range_value_t<Range>>
void reduce_scatter_sum(const Group& group, const Range& values, detail::VectorOf<Range>& shard,
                        Label label = {}) {
  detail::reduce_scatter_sum(group, detail::values_of(values), detail::result_in(shard), label,
                             detail::Mode::blocking)
      .wait();
}

/// The same into a new vector.
template <detail::ValueRange Range>
  requires Element<std::ranges::range_value_t<Range>>
[[nodiscard]] detail::VectorOf<Range> reduce_scatter_sum(const Group& group, const Range& values,
                                                         Label label = {}) {
  detail::VectorOf<Range> shard;
  reduce_scatter_sum(group, values, shard, label);
  return shard;
}

template <detail::BorrowedValues Range>
  requires Element<std::ranges::range_value_t<Range>>
Work reduce_scatter_sum_async(const Group& group, Range&& values, detail::VectorOf<Range>& shard,
                              Label label = {}) {
  return detail::reduce_scatter_sum(group, detail::values_of(values), detail::result_in(shard),
                                    label, detail::Mode::async);
}

/// Collective. The sum of all ranks' values as if computed exactly and rounded once to nearest, so
/// it does not depend on how they are split or ordered. Ranks may pass any number of values.
[[nodiscard]] double exact_sum(const Group& group, std::span<const double> values,
                               Label label = {});
[[nodiscard]] double exact_sum(const Group& group, std::span<const float> values, Label label = {});

}  // namespace distinit
