#pragma once

#include <cstdint>
#include <distinit/detail/draw.hpp>
#include <span>

#include "support/avx2.hpp"

namespace distinit::detail::draw {

/// Does what `fill` does, with a chosen instruction set, which the CPU must support. Tests use it
/// to show that all instruction sets draw the same values.
template <class Map>
void fill_with(Instructions instructions, Source source, std::uint64_t position, const Map& map,
               std::span<typename Map::Value> values) noexcept;

}  // namespace distinit::detail::draw
