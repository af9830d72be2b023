#pragma once

#include <cstddef>
#include <span>

#include "device/plugin.hpp"
#include "reduce/partial.hpp"

// Packs work into the kernels' tables, so that one launch serves many tensors.

namespace distinit::detail::device {

/// In a sum's buffers each tensor starts at a multiple of this many elements, and so of 256 bytes,
/// as a tensor of its own does. Some of PyTorch's kernels round differently at other addresses.
inline constexpr std::size_t tensor_alignment = 128;

/// Queues the merges on `stream`. They run concurrently, so none may write what another uses. Each
/// has at most `ReduceTable::max_inputs` inputs.
void launch(Driver& driver, std::span<const Merge> merges, Stream stream);

/// A buffer to hash, and the 64-bit number in device memory that receives the hash.
struct Hashed {
  Address values;
  std::size_t bytes;
  Address sum;
  /// If this is a floating-point type, the buffer is also searched for NaNs and infinities.
  DType searched_as = DType::uint8;
};

/// Queues kernels that add each buffer's hash to its `sum`, or subtract it. If a search finds
/// anything, the 64-bit number at `has_non_finite` becomes 1.
void launch(Driver& driver, std::span<const Hashed> buffers, bool subtracts, Stream stream,
            Address has_non_finite = 0);

/// One copy between buffers in device memory or in pinned host memory.
struct Copy {
  Address to;
  Address from;
  std::size_t bytes;
  IfChanged condition{};
};

/// Queues the copies. They run concurrently, so none may write what another uses.
void launch(Driver& driver, std::span<const Copy> copies, Stream stream);

/// Queues the updates of tensors of one type.
void launch(Driver& driver, DType dtype, std::span<const Update> updates, Stream stream);

}  // namespace distinit::detail::device
