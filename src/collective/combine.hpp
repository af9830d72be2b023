#pragma once

#include <cstddef>

namespace distinit::detail {

/// Combines the payloads of two neighbouring blocks of ranks. `lower` is from the block with the
/// lower ranks. `result` may be the same buffer as either input.
using Combine = void (*)(const std::byte* lower, const std::byte* upper, std::byte* result,
                         std::size_t bytes);

}  // namespace distinit::detail
