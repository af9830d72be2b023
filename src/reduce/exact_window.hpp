#pragma once

// The fast path of ExactAccumulator. Most blocks of real data have all their exponents within a
// narrow window, and such a block can be summed in two integers, four values at a time.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

namespace distinit::detail {

inline constexpr int window_bits = 53;
/// The sum of this many values of `window_bits` bits fits in 63 bits.
inline constexpr std::size_t window_values = 1024;

struct WindowSum {
  /// The sum is (low + high 2^window_bits) times the last bit of a number with exponent `base`.
  std::int64_t low = 0;
  std::int64_t high = 0;
  /// The biased exponents of the values that are not zero. If all are zero, least > greatest.
  int least_exponent = std::numeric_limits<int>::max();
  int greatest_exponent = 0;
};

/// Needs AVX2, and a multiple of 4 values up to `window_values`. The sum is right only if each
/// value is zero or a normal number with an exponent from `base` to `base + window_bits`.
[[nodiscard]] WindowSum sum_window(std::span<const double> block, int base);
[[nodiscard]] WindowSum sum_window(std::span<const float> block, int base);

}  // namespace distinit::detail
