#pragma once

#include <cstdint>
#include <distinit/detail/host_device.hpp>
#include <string_view>

namespace distinit::detail {

/// Scrambles a word, so that each input bit affects all output bits. It is SplitMix64's finalizer,
/// and a bijection.
[[nodiscard]] DISTINIT_HOST_DEVICE constexpr std::uint64_t mixed(std::uint64_t word) {
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9U;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EBU;
  return word ^ (word >> 31U);
}

/// A hash that is the same in every process, unlike std::hash, so ranks can compare texts by it.
[[nodiscard]] std::uint64_t hash_of(std::string_view text, std::uint64_t seed = 0);

}  // namespace distinit::detail
