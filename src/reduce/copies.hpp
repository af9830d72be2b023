#pragma once

#include <cstddef>
#include <span>

// Copies for the places where memcpy is slow. `W` is float or double, and a NaN may become
// canonical.

namespace distinit::detail {

/// To or from memory that another core had last. There, memcpy's string instructions take several
/// times as long as a loop of vector moves.
template <class W>
void copy_between_cores(std::span<const W> values, W* to);

/// Moves the start of `slot` to `taken`, and puts `given` in its place. One pass asks the other
/// core for each cache line once, where two copies would ask twice.
template <class W>
void trade_between_cores(W* slot, std::span<W> taken, std::span<const W> given);

/// For values that would leave the cache before their next use. It neither reads the memory that it
/// overwrites nor pushes anything else out.
void copy_past_cache(std::span<const std::byte> bytes, void* to);

}  // namespace distinit::detail
