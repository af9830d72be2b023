#include "reduce/arithmetic.hpp"

#include <cmath>
#include <limits>

#include "support/catch.hpp"

namespace distinit::test {
namespace {

using namespace detail;

/// The value of a 16-bit float's magnitude, from the definition. Past the largest comes 2^(max+1).
float value_by_definition(int bits, int fraction_bits, int bias) {
  const int exponent = bits >> fraction_bits;
  const int significand =
      (bits & ((1 << fraction_bits) - 1)) + (exponent > 0 ? 1 << fraction_bits : 0);
  return std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - fraction_bits);
}

template <class T>
int conversion_errors(int infinity_bits, int fraction_bits, int bias) {
  int errors = 0;
  const auto expect = [&](float value, int bits) {
    errors +=
        narrowed<T>(value).bits != bits || narrowed<T>(-value).bits != (bits | 0x8000) ? 1 : 0;
  };
  for (int bits = 0; bits < infinity_bits; ++bits) {
    const float value = value_by_definition(bits, fraction_bits, bias);
    errors += widened(T{static_cast<std::uint16_t>(bits | 0x8000)}) != -value ? 1 : 0;
    const int exponent = std::max(bits >> fraction_bits, 1) - bias - fraction_bits;
    const float tie = value + std::ldexp(0.5F, exponent);
    expect(value, bits);
    expect(std::nextafter(tie, 0.0F), bits);
    expect(tie, bits + bits % 2);
    expect(std::nextafter(tie, INFINITY), bits + 1);
  }
  expect(std::numeric_limits<float>::max(), infinity_bits);
  expect(INFINITY, infinity_bits);
  return errors;
}

TEST_CASE("every 16-bit float widens exactly, and narrowing rounds to nearest even") {
  CHECK(conversion_errors<Float16>(0x7C00, 10, 15) == 0);
  CHECK(conversion_errors<BFloat16>(0x7F80, 7, 127) == 0);
  CHECK(widened(Float16{0xFC00}) == -INFINITY);
  CHECK(std::isnan(widened(Float16{0x7C01})));
}

TEST_CASE("any NaN narrows to the canonical one") {
  const auto odd_nan = same_bits<float>(0xFFFFFFFFU);
  CHECK(narrowed<Float16>(odd_nan).bits == 0x7E00);
  CHECK(narrowed<BFloat16>(odd_nan).bits == 0x7FC0);
  CHECK(same_bits<std::uint32_t>(narrowed<float>(odd_nan)) == 0x7FC00000);
  CHECK(same_bits<std::uint64_t>(narrowed<double>(odd_nan)) == 0x7FF8000000000000);
}

}  // namespace
}  // namespace distinit::test
