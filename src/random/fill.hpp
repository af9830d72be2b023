#pragma once

#include <cstdint>
#include <distinit/detail/draw.hpp>
#include <span>

#include "support/avx2.hpp"

namespace distinit::detail::draw {

/// `fill` with instructions that the CPU must have.
template <class Map>
void fill_with(Instructions instructions, Source source, std::uint64_t position, const Map& map,
               std::span<typename Map::Value> values) noexcept;

}  // namespace distinit::detail::draw
