#pragma once

#include <cstddef>
#include <vector>

#include "reduce/address.hpp"
#include "reduce/arithmetic.hpp"
#include "reduce/tree.hpp"

// Plain descriptions of partial sums and of the work on them, in host or device memory.

namespace distinit::detail {

/// A partial sum: a buffer that holds the sum of one subtree's leaves.
struct Partial {
  /// Address 0 means that all values are zero.
  Address address = 0;
  LeafSpan leaves{0, 1};
  /// Whether the values have the caller's type. Otherwise they have its `wide_type_of`.
  bool is_narrow = true;

  [[nodiscard]] std::size_t element_bytes(DType dtype) const {
    return size_of(is_narrow ? dtype : wide_type_of(dtype));
  }
  /// The rest of this partial sum, from element number `first` on.
  [[nodiscard]] Partial from(std::size_t first, DType dtype) const {
    return {address + first * element_bytes(dtype), leaves, is_narrow};
  }
};

/// Combines consecutive subtrees into the subtree that they make up, element by element and in the
/// tree's order. A merge with one input is a conversion or a copy.
struct Merge {
  DType dtype;
  Op op;
  std::vector<Partial> inputs;
  Partial result;
  std::size_t elements;
};

/// One contiguous buffer that the ranks reduce together.
struct Segment {
  DType dtype = DType::float32;
  Op op = Op::sum;
  std::size_t elements = 0;
  /// This rank's partial sums, in leaf order. A partial sum is narrow if it is a single leaf.
  std::vector<Partial> partials{};
  /// Where the narrow result goes. It may overwrite a partial sum of the same type.
  Address total = 0;
};

}  // namespace distinit::detail
