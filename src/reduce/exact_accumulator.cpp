#include "reduce/exact_accumulator.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "reduce/exact_window.hpp"

namespace distinit::detail {
namespace {

/// The fields of an IEEE float or double.
template <class T>
struct Ieee {
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  static constexpr int width = 8 * sizeof(T);
  static constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
  static constexpr Bits hidden_bit = Bits{1} << fraction_bits;
  /// The exponent of infinities and NaNs.
  static constexpr int top_exponent = 2 * std::numeric_limits<T>::max_exponent - 1;

  explicit Ieee(T value) : bits(std::bit_cast<Bits>(value)) {}

  [[nodiscard]] Bits sign() const { return bits >> (width - 1); }
  [[nodiscard]] Bits magnitude() const { return bits << 1 >> 1; }
  [[nodiscard]] Bits exponent() const { return magnitude() >> fraction_bits; }
  [[nodiscard]] Bits fraction() const { return bits & (hidden_bit - 1); }
  [[nodiscard]] Bits significand() const { return std::min(magnitude(), fraction() | hidden_bit); }

  /// Where the accumulator has the last bit of a significand with this exponent.
  static unsigned place_of(std::uint64_t exponent) {
    constexpr int least = 1074 + std::numeric_limits<T>::min_exponent - 1 - fraction_bits;
    return least + std::max(static_cast<unsigned>(exponent), 1U) - 1;
  }

  Bits bits;
};

}  // namespace

/// The state of one call of `add`. It takes the values in blocks, each by the fastest of three
/// exact methods that applies: with AVX2 if the block's exponents lie in a narrow window (see
/// `exact_window.hpp`), or else through one bin for each exponent, or else one value at a time.
template <class T>
class ExactAccumulator::Adder {
 public:
  Adder(ExactAccumulator& sum, Instructions instructions)
      : sum_(sum), instructions_(instructions) {}

  void add(std::span<const T> values) {
    const auto is_minus_zero = [](T value) { return Number(value).bits == Number(-T{0}).bits; };
    if (values.empty()) return;
    sum_.seen_ |= std::ranges::all_of(values, is_minus_zero) ? minus_zero : other_value;

    // `sum_window` takes only a multiple of 4 values.
    add_each(values.last(values.size() % 4));
    values = values.first(values.size() / 4 * 4);
    for (std::size_t blocks = 1; !values.empty(); ++blocks) {
      const auto block = values.first(std::min(window_values, values.size()));
      // Clearing and reading the bins does not pay for few values.
      const bool few = bins_.empty() && values.size() < bin_count / 2;
      if (!try_window(block)) few ? add_each(block) : add_to_bins(block);
      values = values.subspan(block.size());
      // A block moves a digit by less than 2^43.
      if (blocks % 4096 == 0) sum_.carry();
    }
    empty_bins();
    sum_.carry();
  }

 private:
  using Number = Ieee<T>;
  static constexpr std::size_t bin_count = 2 * (Number::top_exponent + 1);

  /// Guesses that the last block's window fits this one too, so that memory is read in one pass.
  bool try_window([[maybe_unused]] std::span<const T> block) {
#ifdef __x86_64__
    if (instructions_ != Instructions::avx2) return false;
    if (blocks_to_skip_ > 0) {
      --blocks_to_skip_;
      return false;
    }
    WindowSum window = sum_window(block, base_);
    const int least = window.least_exponent;
    const int greatest = window.greatest_exponent;
    if (least > greatest) return true;
    if (least == 0 || greatest == Number::top_exponent || greatest - least > window_bits) {
      blocks_to_skip_ = next_blocks_to_skip_;
      next_blocks_to_skip_ = std::min(2 * next_blocks_to_skip_ + 1, 31);
      return false;
    }
    if (least < base_ || greatest > base_ + window_bits) {
      base_ = std::max(1, (least + greatest - window_bits + 1) / 2);
      window = sum_window(block, base_);
    }
    next_blocks_to_skip_ = 0;
    sum_.add_at(Number::place_of(base_), std::abs(window.low), window.low < 0);
    sum_.add_at(Number::place_of(base_) + window_bits, std::abs(window.high), window.high < 0);
    return true;
#else
    return false;
#endif
  }

  void add_each(std::span<const T> values) {
    for (const T value : values) {
      const Number number(value);
      if (number.exponent() != Number::top_exponent) {
        sum_.add_at(Number::place_of(number.exponent()), number.significand(), number.sign() != 0);
      } else if (number.fraction() != 0) {
        sum_.seen_ |= not_a_number;
      } else {
        sum_.seen_ |= number.sign() != 0 ? minus_infinity : plus_infinity;
      }
    }
  }

  /// One integer for each sign and exponent, as in Neal's large superaccumulator (2015).
  void add_to_bins(std::span<const T> block) {
    bins_.resize(bin_count);
    std::uint64_t* const bins = bins_.data();
#pragma GCC unroll 4
    for (const T value : block) {
      const Number number(value);
      const std::size_t bin = number.bits >> Number::fraction_bits;
      std::uint64_t total = 0;
      const bool wrapped = __builtin_add_overflow(bins[bin], number.significand(), &total);
      bins[bin] = total;
      if (wrapped) spill(bin);
    }
    // If the block has an infinity or a NaN, `add_each` notes which. That counts the finite values
    // twice, but they no longer affect the result.
    const std::uint64_t plus = std::exchange(bins[Number::top_exponent], 0);
    const std::uint64_t minus = std::exchange(bins[bin_count - 1], 0);
    if (plus != 0 || minus != 0) add_each(block);
  }

  static unsigned place_of_bin(std::size_t bin) { return Number::place_of(bin % (bin_count / 2)); }

  /// Adds the 2^64 that a bin has just lost.
  [[gnu::cold, gnu::noinline]] void spill(std::size_t bin) {
    sum_.add_at(place_of_bin(bin) + 64, /*magnitude=*/1, /*negative=*/bin >= bin_count / 2);
  }

  void empty_bins() {
    for (std::size_t bin = 0; bin < bins_.size(); ++bin) {
      if (bins_[bin] != 0)
        sum_.add_at(place_of_bin(bin), bins_[bin], /*negative=*/bin >= bin_count / 2);
    }
  }

  ExactAccumulator& sum_;
  Instructions instructions_;
  /// The biased exponent at which the window starts. The first guess is for values from 2^-37 to
  /// 2^16.
  int base_ = Number::top_exponent / 2 - 37;
  /// How many blocks to skip before the window is tried again. Each failed try reads a block twice.
  int blocks_to_skip_ = 0;
  int next_blocks_to_skip_ = 0;
  std::vector<std::uint64_t> bins_;
};

void ExactAccumulator::add(std::span<const double> values, Instructions instructions) {
  Adder<double>(*this, instructions).add(values);
}

void ExactAccumulator::add(std::span<const float> values, Instructions instructions) {
  Adder<float>(*this, instructions).add(values);
}

void ExactAccumulator::merge(const ExactAccumulator& other) {
  for (std::size_t i = 0; i < digit_count; ++i) digits_[i] += other.digits_[i];
  seen_ |= other.seen_;
  carry();
}

void ExactAccumulator::add_at(unsigned place, std::uint64_t magnitude, bool negative) {
  const std::int64_t sign = 1 - 2 * std::int64_t{negative};
  const unsigned shift = place % digit_bits;
  const std::uint64_t upper = magnitude >> (digit_bits - shift);
  const std::size_t first = place / digit_bits;
  digits_[first] += sign * static_cast<std::uint32_t>(magnitude << shift);
  digits_[first + 1] += sign * static_cast<std::uint32_t>(upper);
  digits_[first + 2] += sign * static_cast<std::uint32_t>(upper >> digit_bits);
}

void ExactAccumulator::carry() {
  std::int64_t carried = 0;
  for (std::size_t i = 0; i + 1 < digit_count; ++i) {
    carried += digits_[i];
    digits_[i] = static_cast<std::uint32_t>(carried);
    carried >>= digit_bits;
  }
  digits_.back() += carried;
}

/// The bits of the double nearest to a sum that is not negative.
std::uint64_t ExactAccumulator::rounded_magnitude() const {
  constexpr auto infinity = std::bit_cast<std::uint64_t>(std::numeric_limits<double>::infinity());
  const auto digit = [&](std::size_t i) { return static_cast<std::uint64_t>(digits_[i]); };
  std::size_t top = digit_count - 1;
  while (top > 0 && digit(top) == 0) --top;
  const std::size_t length = top * digit_bits + std::bit_width(digit(top));
  // Up to 53 bits fit as they are, subnormal or not.
  if (length <= 53) return digit(1) << digit_bits | digit(0);
  // The largest double is just below 2^1024, which is 2^2098 units.
  if (length > 2098) return infinity;

  // `kept` is the significand and the first bit that does not fit, which is worth half a step.
  const std::size_t place = length - 54;
  const std::size_t first = place / digit_bits;
  const std::size_t shift = place % digit_bits;
  const std::uint64_t upper = digit(first + 2) << digit_bits | digit(first + 1);
  const std::uint64_t kept = upper << (digit_bits - shift) | digit(first) >> shift;
  bool above_half = digit(first) % (1ULL << shift) != 0;
  for (std::size_t i = 0; i < first; ++i) above_half |= digit(i) != 0;
  const bool round_up = (kept & 1) != 0 && (above_half || (kept & 2) != 0);
  // The hidden bit adds 1 to the exponent, and so does a carry out of the significand.
  return (std::uint64_t{place + 1} << 52) + (kept >> 1) + (round_up ? 1 : 0);
}

double ExactAccumulator::rounded() const {
  using Limits = std::numeric_limits<double>;
  const auto seen = [&](std::uint64_t all) { return (seen_ & all) == all; };
  if (seen(not_a_number) || seen(plus_infinity | minus_infinity)) return Limits::quiet_NaN();
  if (seen(plus_infinity)) return Limits::infinity();
  if (seen(minus_infinity)) return -Limits::infinity();
  if (digits_.back() >= 0 && seen_ != minus_zero) return std::bit_cast<double>(rounded_magnitude());

  ExactAccumulator negated = *this;
  for (std::int64_t& digit : negated.digits_) digit = -digit;
  negated.carry();
  return -std::bit_cast<double>(negated.rounded_magnitude());
}

}  // namespace distinit::detail
