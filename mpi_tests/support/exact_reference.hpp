#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <distinit/random.hpp>
#include <limits>
#include <span>
#include <string>
#include <vector>

namespace distinit::test {

/// The exact sum of finite values, by a way that shares nothing with the library's: one counter for
/// each binary place, then the C library reads the digits as text and rounds.
template <class T>
double reference_exact_sum(std::span<const T> values, int sign = 1) {
  constexpr int lowest = -1128;
  std::vector<std::int64_t> places(2400);
  for (const double value : values) {
    int exponent = 0;
    const auto whole = static_cast<std::int64_t>(std::ldexp(std::frexp(value, &exponent), 53));
    places[exponent - 53 - lowest] += sign * (whole % (1 << 26));
    places[exponent - 27 - lowest] += sign * (whole / (1 << 26));
  }
  std::string digits;
  std::int64_t carried = 0;
  for (std::size_t place = 0; place < places.size(); place += 4) {
    for (int bit = 0; bit < 4; ++bit) carried += places[place + bit] * (1 << bit);
    digits += "0123456789abcdef"[carried & 15];
    carried >>= 4;
  }
  if (carried < 0) return -reference_exact_sum(values, -1);
  std::ranges::reverse(digits);
  return std::strtod(("0x" + digits + "p" + std::to_string(lowest)).c_str(), nullptr);
}

/// Finite values with exponents over a random range, some zeros, and often heavy cancellation.
template <class T>
std::vector<T> hard_values(RandomStream stream, std::size_t count) {
  using Limits = std::numeric_limits<T>;
  const auto between = [&](int low, int high) {
    return static_cast<int>(stream.draw(UniformInt(low, high + 1)));
  };
  const int spreads[] = {0, 5, 52, 53, 54, 100, 3000};
  const int spread = spreads[between(0, 6)];
  const int least = Limits::min_exponent - Limits::digits;
  const int greatest = Limits::max_exponent - 1;
  const Bernoulli zero(between(0, 2) / 4.0);
  const Bernoulli negative(between(0, 2) / 2.0);
  const Bernoulli move(between(0, 1) / 1500.0);
  const Uniform<T> significand(1, 2);

  std::vector<T> values(count);
  int first = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (i == 0 || stream.draw(move) != 0) {
      first = std::clamp(between(least - 200, greatest + 200), least, greatest) - spread / 2;
    }
    const int exponent = between(std::max(first, least), std::min(first + spread, greatest));
    const T size = std::ldexp(stream.draw(significand), exponent);
    values[i] = stream.draw(zero) != 0 ? 0 : stream.draw(negative) != 0 ? -size : size;
  }
  if (between(0, 1) == 1) {
    for (std::size_t i = 1; i < count / 2; ++i) values[count - i] = -values[i];
  }
  return values;
}

}  // namespace distinit::test
