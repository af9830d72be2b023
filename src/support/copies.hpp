#pragma once

#include <cstddef>
#include <span>

// Memory copies for the cases in which memcpy is slow: memory shared between ranks, and large data.

namespace distinit::detail {

/// Data that is larger than this has probably left the cache before its next use.
inline constexpr std::size_t largest_cached_bytes = std::size_t{8} << 20U;

/// Copies to or from memory that another core has used last. On such memory, memcpy's string
/// instructions take several times as long as this loop of ordinary, cached vector moves.
void copy_between_cores(std::span<const std::byte> bytes, void* to);

/// Copies the start of the shared `slot` to `taken`, and overwrites the slot with `given`. A single
/// pass fetches each cache line from the other core once, where two copies would fetch it twice.
void trade_between_cores(std::byte* slot, std::span<std::byte> taken,
                         std::span<const std::byte> given);

/// Copies with non-temporal stores, which neither read the target nor evict anything from the
/// cache.
void copy_non_temporal(std::span<const std::byte> bytes, void* to);

}  // namespace distinit::detail
