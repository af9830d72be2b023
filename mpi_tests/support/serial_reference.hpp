#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <distinit/sum.hpp>
#include <limits>
#include <span>
#include <vector>

#include "reduce/arithmetic.hpp"
#include "support/mix.hpp"

// Made-up values for each leaf, and their reductions one element at a time.

namespace distinit::test {

using Bytes = std::vector<std::byte>;

/// Elements `first` to `first + count` of a sequence that repeats, with a prime period that no
/// piece or shard shares.
template <class T>
Bytes periodic(std::size_t first, std::size_t count, const auto& value_at) {
  constexpr std::size_t period = 251;
  Bytes bytes(count * sizeof(T));
  for (std::size_t i = 0; i < std::min(count, period); ++i) {
    const T value = value_at((first + i) % period);
    std::memcpy(&bytes[i * sizeof(T)], &value, sizeof(T));
  }
  for (std::size_t done = period * sizeof(T); done < bytes.size(); done *= 2)
    std::memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
  return bytes;
}

/// Integers overflow. Floats differ widely in size, so that another order shows, and some elements
/// are zeros, infinities or odd NaNs.
template <Element T>
T made_up_value(std::uint64_t seed, int leaf, std::size_t element) {
  const std::uint64_t of_element = detail::mixed(detail::mixed(seed) + element);
  const std::uint64_t bits = detail::mixed(of_element + leaf + 1);
  if constexpr (std::same_as<T, bool>) {
    return bits % 8 < of_element % 9;
  } else if constexpr (!Summable<T>) {
    return static_cast<T>(bits | (of_element & 1U));
  } else {
    using W = detail::Wide<T>;
    const W sign = bits % 2 == 0 ? 1 : -1;
    const bool is_rare = bits % 6 < 2;
    if (of_element % 16 == 0) return detail::narrowed<T>(sign * 0);
    if (of_element % 16 == 1 && is_rare)
      return detail::narrowed<T>(sign * std::numeric_limits<W>::infinity());
    if (of_element % 16 == 2 && is_rare) {
      T nan;
      std::memset(&nan, 0xFF, sizeof nan);
      return nan;
    }
    const auto significand = static_cast<W>(static_cast<std::int64_t>(detail::mixed(bits)));
    return detail::narrowed<T>(std::ldexp(significand, static_cast<int>(bits >> 60U) - 71));
  }
}

template <std::floating_point W>
W reference_pair(Op op, W a, W b) {
  if (op == Op::sum) return a + b;
  if (op == Op::product) return a * b;
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<W>::quiet_NaN();
  if (a == 0 && b == 0) return std::signbit(a) == (op == Op::min) ? a : b;
  return op == Op::min ? std::min(a, b) : std::max(a, b);
}

template <std::integral T>
T reference_pair(Op op, T a, T b) {
  if (op == Op::min) return std::min(a, b);
  if (op == Op::max) return std::max(a, b);
  const auto x = static_cast<std::uint64_t>(+a);
  const auto y = static_cast<std::uint64_t>(+b);
  return static_cast<T>(op == Op::sum ? x + y : x * y);
}

/// The definition of the sum tree.
inline auto reference_tree(Op op, int low, int high, const auto& value_of) {
  if (high - low == 1) return value_of(low);
  const int middle = low + static_cast<int>(std::bit_floor<unsigned>(high - low - 1));
  return reference_pair(op, reference_tree(op, low, middle, value_of),
                        reference_tree(op, middle, high, value_of));
}

template <Element T>
Bytes made_up_values(std::uint64_t seed, int leaf, std::size_t count) {
  return periodic<T>(0, count, [&](std::size_t i) { return made_up_value<T>(seed, leaf, i); });
}

/// Elements `first` to `first + count` of the reduction of all leaves' made-up values.
template <Element T>
Bytes reference_reduction(Op op, std::uint64_t seed, int leaves, std::size_t first,
                          std::size_t count) {
  return periodic<T>(first, count, [&](std::size_t i) {
    const auto value_of = [&](int leaf) { return made_up_value<T>(seed, leaf, i); };
    if constexpr (Summable<T>) {
      return detail::narrowed<T>(
          reference_tree(op, 0, leaves, [&](int leaf) { return detail::widened(value_of(leaf)); }));
    } else {
      return reference_tree(op, 0, leaves, value_of);
    }
  });
}

}  // namespace distinit::test
