#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collective/channel.hpp"

namespace distinit::detail {

/// The bytes that an alltoall sends to each rank. `counts` are in rows; none make equal parts.
[[nodiscard]] std::vector<std::size_t> part_sizes(const Values& values,
                                                  std::span<const std::size_t> counts, int ranks);

/// In a collective that has opened, tells each rank its number of `sizes`. Sets `received` to what
/// the ranks have told this one, which lasts until the next collective.
Task exchange_sizes(Channel& channel, std::span<const std::size_t> sizes,
                    std::span<const std::size_t>& received);

}  // namespace distinit::detail
