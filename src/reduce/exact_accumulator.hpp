#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "support/avx2.hpp"

namespace distinit::detail {

/// Holds the exact sum of up to 2^64 floats and doubles, as one very long fixed-point number.
/// Nothing is rounded before `rounded`, so the order of the values does not matter. It uses only
/// integer arithmetic, which rounding modes and flush-to-zero cannot affect. It is trivially
/// copyable, so ranks can send it as bytes.
class ExactAccumulator {
 public:
  void add(std::span<const double> values, Instructions instructions = best_instructions());
  void add(std::span<const float> values, Instructions instructions = best_instructions());
  void merge(const ExactAccumulator& other);

  /// The nearest double, ties to even. As in IEEE 754: the quiet NaN after a NaN or both
  /// infinities, and -0 only if every value was -0. No values give +0.
  [[nodiscard]] double rounded() const;

 private:
  template <class T>
  class Adder;

  static constexpr int digit_bits = 32;
  /// The range of double spans 2098 bits, and adding 2^64 values needs 64 more.
  static constexpr std::size_t digit_count = 68;

  /// The special values that have occurred, which the digits cannot express.
  enum Seen : std::uint64_t {
    minus_zero = 1,
    other_value = 2,
    plus_infinity = 4,
    minus_infinity = 8,
    not_a_number = 16,
  };

  /// Adds or subtracts `magnitude` times 2^`place` units, and leaves the carries for later.
  void add_at(unsigned place, std::uint64_t magnitude, bool negative);
  void carry();
  [[nodiscard]] std::uint64_t rounded_magnitude() const;

  /// In units of 2^-1074, lowest first. After `carry`, all digits are below 2^32, and only the
  /// last can be negative.
  std::array<std::int64_t, digit_count> digits_{};
  std::uint64_t seen_ = 0;
};

}  // namespace distinit::detail
