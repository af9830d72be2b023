#pragma once

#include <cstddef>

namespace distinit::detail {

/// Merges what two neighbouring sets of ranks hold. `result` may be one of the two.
using Combine = void (*)(const std::byte* lower, const std::byte* upper, std::byte* result,
                         std::size_t bytes);

}  // namespace distinit::detail
