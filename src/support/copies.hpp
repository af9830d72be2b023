#pragma once

#include <cstddef>
#include <span>

// Copies for the places where memcpy is slow.

namespace distinit::detail {

/// Data of more bytes than this is unlikely to be in the cache still when it is next used.
inline constexpr std::size_t largest_cached_bytes = std::size_t{8} << 20U;

/// To or from memory that another core had last. There, memcpy's string instructions take several
/// times as long as a loop of vector moves.
void copy_between_cores(std::span<const std::byte> bytes, void* to);

/// Moves the start of `slot` to `taken`, and puts `given` in its place. One pass asks the other
/// core for each cache line once, where two copies would ask twice.
void trade_between_cores(std::byte* slot, std::span<std::byte> taken,
                         std::span<const std::byte> given);

/// With non-temporal stores, which neither read the memory that they overwrite nor evict anything.
void copy_non_temporal(std::span<const std::byte> bytes, void* to);

}  // namespace distinit::detail
