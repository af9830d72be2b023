#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/dtype.hpp>
#include <span>
#include <vector>

namespace distinit::detail {

/// The type and size of one tensor of a sum, such as a parameter's gradient.
struct GradientForm {
  DType dtype = DType::float32;
  std::size_t elements = 0;

  friend bool operator==(const GradientForm&, const GradientForm&) = default;
};

/// How a `SumLayout` arranges its tensors. None of these choices affects the bits of a sum.
struct Packing {
  /// Each tensor starts at a multiple of this many elements, which is a power of two.
  std::size_t alignment = 1;
  /// A bucket takes no further tensor once it has this size.
  std::size_t bucket_bytes = SIZE_MAX;
  /// Whether a 16-bit tensor goes into a float32 bucket, so that its total is float32 too.
  bool widens = true;
};

/// Says where each tensor of a sum lies in the flat buffers that hold partial sums and totals.
///
/// Tensors of one type lie end to end in buckets, and the ranks reduce a bucket as one array,
/// including the padding between its tensors. The buckets follow the order in which the tensors
/// become ready, so a sum can start on the first bucket while later ones are still being computed.
/// A buffer of partial sums has room for wide values; the buffer of totals has the buckets' types.
class SumLayout {
 public:
  /// Consecutive elements of one bucket: a tensor, several tensors, or the whole bucket.
  struct Range {
    /// The type of the bucket.
    DType dtype = DType::float32;
    /// The byte at which the bucket starts in a buffer of partial sums.
    std::size_t bucket_offset = 0;
    /// The byte at which this range starts in the buffer of totals.
    std::size_t total_offset = 0;
    /// The index of the range's first element in its bucket.
    std::size_t first = 0;
    std::size_t elements = 0;

    friend bool operator==(const Range&, const Range&) = default;
  };

  /// The tensors start in the order of `forms`.
  explicit SumLayout(std::span<const GradientForm> forms = {}, Packing packing = {});

  /// Puts the last tensor first, which is roughly the order of a backward pass.
  void use_reverse_order();
  /// Puts the tensors with low keys first. Tensors of float64 always follow all others.
  void sort_by(std::span<const std::uint32_t> keys);

  [[nodiscard]] std::span<const GradientForm> forms() const { return forms_; }
  [[nodiscard]] std::size_t size() const { return forms_.size(); }
  [[nodiscard]] const Range& operator[](std::size_t tensor) const { return tensors_[tensor]; }
  /// The tensors' indices, from the start of a buffer to its end.
  [[nodiscard]] std::span<const std::size_t> order() const { return memory_order_; }
  [[nodiscard]] const std::vector<Range>& buckets() const { return buckets_; }
  /// For each bucket, the position in `order()` that follows its last tensor.
  [[nodiscard]] std::span<const std::size_t> bucket_ends() const { return bucket_ends_; }
  /// The fewest ranges that cover exactly the chosen tensors. `is_chosen` is indexed by tensor.
  [[nodiscard]] std::vector<Range> ranges_of(const std::vector<bool>& is_chosen) const;

  /// The size of a buffer of partial sums, and of the totals. Neither depends on the order.
  [[nodiscard]] std::size_t partial_bytes() const { return partial_bytes_; }
  [[nodiscard]] std::size_t total_bytes() const { return total_bytes_; }
  /// Rounds a number of elements up to the alignment.
  [[nodiscard]] std::size_t padded(std::size_t elements) const {
    return (elements + packing_.alignment - 1) & ~(packing_.alignment - 1);
  }
  /// A hash of the tensors' forms and their order, by which ranks compare their layouts.
  [[nodiscard]] std::uint64_t hash() const { return hash_; }

 private:
  void lay_out();

  std::vector<GradientForm> forms_;
  Packing packing_;
  /// The order in which the tensors become ready. Grouping them by type gives `memory_order_`.
  std::vector<std::size_t> ready_order_;
  std::vector<std::size_t> memory_order_;
  std::vector<Range> tensors_;
  std::vector<Range> buckets_;
  std::vector<std::size_t> bucket_ends_;
  std::size_t partial_bytes_ = 0;
  std::size_t total_bytes_ = 0;
  std::uint64_t hash_ = 0;
};

}  // namespace distinit::detail
