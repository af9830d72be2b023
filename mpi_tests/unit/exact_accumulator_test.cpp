#include "reduce/exact_accumulator.hpp"

#include <bit>
#include <cfenv>
#include <numeric>

#include "support/exact_reference.hpp"
#include "support/property.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace distinit::test {
namespace {

using detail::ExactAccumulator;
using detail::Instructions;
using DoubleLimits = std::numeric_limits<double>;

std::uint64_t pattern_of(double value) { return std::bit_cast<std::uint64_t>(value); }

template <class T>
double accumulated(const std::vector<T>& values,
                   Instructions instructions = detail::best_instructions()) {
  ExactAccumulator sum;
  sum.add(std::span(values), instructions);
  return sum.rounded();
}

/// Also with the values apart, among so many -0 that each way of adding a block sees them.
template <class T = double>
void check_exact_sum(const std::vector<T>& values, double expected) {
  CAPTURE(values, expected);
  for (const std::size_t gap : {1, 4, 1500}) {
    std::vector<T> spread(values.size() * gap, -T{0});
    for (std::size_t i = 0; i < values.size(); ++i) spread[i * gap] = values[i];
    CHECK(pattern_of(accumulated(spread)) == pattern_of(expected));
    CHECK(pattern_of(accumulated(spread, Instructions::baseline)) == pattern_of(expected));
  }
}

template <class T>
void check_against_exact_reference() {
  check_property([] {
    const RandomStream stream(pick<std::uint64_t>(0, ~0ULL), "values");
    const auto values = hard_values<T>(stream, pick(1, 1 << pick(1, 15)));
    RC_PRE(!std::ranges::all_of(values, [](T value) { return value == 0; }));
    const std::uint64_t expected = pattern_of(reference_exact_sum(std::span(values)));
    RC_ASSERT(pattern_of(accumulated(values)) == expected);
    RC_ASSERT(pattern_of(accumulated(values, Instructions::baseline)) == expected);

    ExactAccumulator total;
    for (auto rest = std::span(values); !rest.empty();) {
      const auto count = pick<std::size_t>(1, rest.size() + 1);
      ExactAccumulator part;
      (pick(0, 2) == 0 ? part : total).add(rest.last(count));
      total.merge(part);
      rest = rest.first(rest.size() - count);
    }
    RC_ASSERT(pattern_of(total.rounded()) == expected);
  });
}

TEST_CASE("an exact sum equals the reference, however it is split") {
  check_against_exact_reference<double>();
  check_against_exact_reference<float>();
}

TEST_CASE("an exact sum survives the cancellation that a plain loop does not") {
  const std::vector values{1e100, 1.0, -1e100, 1e-100};
  CHECK(std::accumulate(values.begin(), values.end(), 0.0) == 1e-100);
  check_exact_sum(values, 1.0);
  check_exact_sum(std::vector(10, 0.1), 1.0);
  check_exact_sum<float>({0x1p127F, 0x1p-149F, -0x1p127F}, 0x1p-149);
}

TEST_CASE("an exact sum rounds once, to nearest, ties to even") {
  for (const double sign : {1.0, -1.0}) {
    for (int exponent = -1000; exponent < -1000 + 33; ++exponent) {
      const double one = std::ldexp(sign, exponent);
      const double half_step = one * 0x1p-53;
      const double speck = sign * DoubleLimits::denorm_min();
      check_exact_sum({one, half_step}, one);
      check_exact_sum({one, half_step, speck}, one + 2 * half_step);
      check_exact_sum({one, half_step, half_step / 2}, one + 2 * half_step);
      check_exact_sum({one, 3 * half_step}, one + 4 * half_step);
      check_exact_sum({one, 3 * half_step, -speck}, one + 2 * half_step);
      check_exact_sum({one, -half_step / 2}, one);
    }
  }
}

TEST_CASE("an exact sum overflows only if its result does") {
  const double most = DoubleLimits::max();
  const double infinity = DoubleLimits::infinity();
  check_exact_sum({most, most, -most}, most);
  check_exact_sum({most, most}, infinity);
  check_exact_sum({-most, -0x1p970}, -infinity);
  check_exact_sum({most, 0x1p970, -DoubleLimits::denorm_min()}, most);
  check_exact_sum<float>({0x1p127F, 0x1p127F}, 0x1p128);

  ExactAccumulator up;
  ExactAccumulator down;
  up.add(std::vector{most});
  down.add(std::vector{-most});
  for (int doubling = 0; doubling < 63; ++doubling) {
    up.merge(up);
    down.merge(down);
  }
  CHECK(down.rounded() == -infinity);
  up.add(std::vector{3.0});
  up.merge(down);
  CHECK(up.rounded() == 3.0);
}

TEST_CASE("an exact sum treats zeros, subnormals, infinities and NaN as IEEE 754 does") {
  const double infinity = DoubleLimits::infinity();
  const double nan = DoubleLimits::quiet_NaN();
  const double speck = DoubleLimits::denorm_min();
  check_exact_sum({}, 0.0);
  check_exact_sum({-0.0, -0.0}, -0.0);
  check_exact_sum({-0.0, 0.0}, 0.0);
  check_exact_sum({-1.0, 1.0}, 0.0);
  check_exact_sum({speck, speck, speck}, 3 * speck);
  check_exact_sum({DoubleLimits::min(), -speck}, 0x0.fffffffffffffp-1022);
  check_exact_sum({DoubleLimits::min(), speck}, 0x1.0000000000001p-1022);
  check_exact_sum({1.0, infinity, -DoubleLimits::max()}, infinity);
  check_exact_sum({-infinity, 1.0, -infinity}, -infinity);
  check_exact_sum({infinity, 1.0, -infinity}, nan);
  check_exact_sum({1.0, -nan, infinity}, nan);
  check_exact_sum({1.0, DoubleLimits::signaling_NaN()}, nan);
  check_exact_sum<float>({1.0F, -std::numeric_limits<float>::infinity()}, -infinity);
  check_exact_sum<float>({std::numeric_limits<float>::quiet_NaN(), 1.0F}, nan);
  CHECK(accumulated(std::vector(4096, infinity)) == infinity);

  ExactAccumulator sum;
  sum.add(std::vector{-0.0});
  sum.merge({});
  CHECK(std::signbit(sum.rounded()));
}

TEST_CASE("an exact sum of millions of equal values loses no carry") {
  const double value = GENERATE(0x1.fffffffffffffp0, -0x1.fffffffffffffp-37, 0x1.fffffffffffffp16,
                                0x1.fffffffffffffp1000);
  const std::vector values(1 << 23, value);
  CHECK(accumulated(values) == value * 0x1p23);
  CHECK(accumulated(values, Instructions::baseline) == value * 0x1p23);
}

TEST_CASE("an exact sum ignores the rounding mode and flush-to-zero") {
  const std::vector tiny(8, 0x1p-149F);
  const std::vector tie{1.0, 0x1p-53, 0.0, 0.0};
  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);  // What linking with -ffast-math does.
#endif
  const double sums[] = {accumulated(tiny), accumulated(tie)};
  std::fesetenv(&saved);
  CHECK(sums[0] == 0x1p-146);
  CHECK(sums[1] == 1.0);
}

}  // namespace
}  // namespace distinit::test
