#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collective/channel.hpp"

namespace distinit::detail {

/// The number of bytes that an alltoall sends to each rank. `counts` are in rows. If they are
/// empty, the parts are equal.
[[nodiscard]] std::vector<std::size_t> part_sizes(const Values& values,
                                                  std::span<const std::size_t> counts, int ranks);

/// Sends `sizes[r]` to each rank r, within a collective that has already opened. Sets `received` to
/// the sizes that the ranks have sent to this one. That span is valid until the next collective.
Task exchange_sizes(Channel& channel, std::span<const std::size_t> sizes,
                    std::span<const std::size_t>& received);

}  // namespace distinit::detail
