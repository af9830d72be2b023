#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/plan.hpp"
#include "reduce/gradient_form.hpp"

// Where the tensors of a sum over leaves lie in device memory. Pure.

namespace distinit::detail::device {

/// Tensors of one type lie end to end in buckets, each of which is one segment of the sum.
class Buckets {
 public:
  struct Bucket {
    DType dtype;
    /// With the gaps between its tensors, whose contents are summed too and never used.
    std::size_t elements = 0;
    std::vector<std::size_t> tensors{};
    /// In a buffer of partials, and in that of the totals.
    std::size_t partial_offset = 0;
    std::size_t total_offset = 0;
  };
  struct Slot {
    std::size_t bucket;
    /// In its bucket.
    std::size_t first;
    std::size_t elements;
  };

  Buckets() = default;
  /// `order` is that in which the tensors become ready, and the buckets follow it.
  Buckets(std::span<const GradientForm> forms, std::span<const std::size_t> order,
          std::size_t bucket_bytes);

  [[nodiscard]] std::span<const Bucket> all() const { return buckets_; }
  [[nodiscard]] const Slot& slot(std::size_t tensor) const { return slots_[tensor]; }
  /// Neither depends on the order.
  [[nodiscard]] std::size_t partial_bytes() const { return partial_bytes_; }
  [[nodiscard]] std::size_t total_bytes() const { return total_bytes_; }
  /// Of a tensor, in the buffer of the totals.
  [[nodiscard]] std::size_t total_offset(std::size_t tensor) const;

 private:
  std::vector<Bucket> buckets_;
  std::vector<Slot> slots_;
  std::size_t partial_bytes_ = 0;
  std::size_t total_bytes_ = 0;
};

/// The sums of the whole subtrees among a rank's leaves, as `LeafStack` is on the host.
class DevicePartials {
 public:
  /// With `spares_earlier`, the last leaf leaves the earlier partials as they are, so that its
  /// tensors can be added again. Its own partial then lies in the totals, if their type allows.
  DevicePartials(int leaves, LeafSpan own, bool spares_earlier);

  /// The memory that it needs beside the totals.
  [[nodiscard]] std::size_t bytes_for(const Buckets& buckets) const;
  /// It refers to `buckets` from now on.
  void place(const Buckets& buckets, Address memory, Address totals);

  /// Adds these tensors of `leaf`. `values` has those of all, and null stands for zeros.
  [[nodiscard]] std::vector<Merge> merges_of(int leaf, std::span<const std::size_t> tensors,
                                             std::span<const void* const> values) const;

  /// Once all leaves have been added to that bucket.
  [[nodiscard]] Segment segment_of(std::size_t bucket) const;

 private:
  [[nodiscard]] std::vector<LeafSpan> subtrees_before(int leaf) const;
  [[nodiscard]] bool ends_in_totals(DType dtype) const;
  [[nodiscard]] Partial partial_of(std::size_t bucket, LeafSpan subtree, std::size_t depth) const;

  int leaves_;
  LeafSpan own_;
  bool spares_earlier_;
  std::vector<LeafSpan> final_;
  /// The most partials before the last leaf, and where that one's lies unless it is in the totals.
  std::size_t deepest_ = 0;
  std::size_t last_depth_ = 0;

  const Buckets* buckets_ = nullptr;
  Address memory_ = 0;
  Address totals_ = 0;
};

}  // namespace distinit::detail::device
