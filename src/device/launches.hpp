#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/plugin.hpp"
#include "reduce/tree.hpp"

// Packs work into the kernels' tables, so that one launch serves many tensors.

namespace distinit::detail::device {

/// The sum of one subtree's leaves.
struct Partial {
  /// Zero stands for zeros.
  Address address = 0;
  LeafSpan leaves{0, 1};
  /// It has the caller's type, and not that in which it is added. They differ for 16-bit floats.
  bool is_narrow = true;

  [[nodiscard]] std::size_t element_bytes(DType dtype) const;
  /// The same, from element number `first` on.
  [[nodiscard]] Partial from(std::size_t first, DType dtype) const;
};

/// Combines consecutive subtrees that make up one, element by element and in the tree's order. With
/// one input it converts or copies.
struct Merge {
  DType dtype;
  Op op;
  /// At most `ReduceTable::max_inputs`.
  std::vector<Partial> inputs;
  Partial result;
  std::size_t elements;
};

/// They run at the same time, so none may write what another uses.
void launch(Driver& driver, std::span<const Merge> merges, Stream stream);

struct Hashed {
  Address values;
  std::size_t bytes;
  Address sum;
};

/// Adds each buffer's hash to its sum, or takes it away.
void launch(Driver& driver, std::span<const Hashed> buffers, bool subtracts, Stream stream);

}  // namespace distinit::detail::device
