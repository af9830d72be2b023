// The constructors of the random distributions. Each validates its parameters, and precomputes the
// `map` that turns random bits into a value. The resulting values may never change.

#include <algorithm>
#include <bit>
#include <cmath>
#include <distinit/distributions.hpp>

#include "support/fail.hpp"

namespace distinit {
namespace {

using detail::fail_input;
namespace draw = detail::draw;

// The probabilities that bound a truncated normal: 37 deviations below the mean, and 8.2 above.
constexpr double least_probability = 0x1p-1000;
constexpr double greatest_probability = 1 - 0x1p-53;

/// Returns the normal distribution's CDF at `z`, by bisecting our own quantile function. The C
/// library's erf would make the draws depend on that library's version.
double probability_below(double z) {
  auto low = std::bit_cast<std::uint64_t>(least_probability);
  auto high = std::bit_cast<std::uint64_t>(greatest_probability);
  while (low < high) {
    const std::uint64_t middle = low + (high - low) / 2;
    if (draw::quantile(std::bit_cast<double>(middle)) < z) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return std::bit_cast<double>(low);
}

}  // namespace

template <detail::Real T>
Uniform<T>::Uniform(T low, T high) {
  if (!(low < high) || !std::isfinite(high - low)) {
    fail_input("Uniform({}, {}): give a low bound below the high one, a finite distance apart", low,
               high);
  }
  this->map = {.low = low, .width = high - low, .last = std::nextafter(high, low)};
}

UniformInt::UniformInt(std::int64_t low, std::int64_t high) {
  if (low >= high) {
    fail_input("UniformInt({}, {}): give a low bound below the high one, which is never drawn", low,
               high);
  }
  const auto first = static_cast<std::uint64_t>(low);
  map = {.low = first, .count = static_cast<std::uint64_t>(high) - first};
}

template <detail::Real T>
Normal<T>::Normal(T mean, T stddev) {
  if (!std::isfinite(mean) || !std::isfinite(stddev) || stddev < 0) {
    fail_input("Normal({}, {}): give a finite mean and a finite standard deviation of 0 or more",
               mean, stddev);
  }
  this->map = {.mean = mean, .stddev = stddev};
}

template <detail::Real T>
TruncatedNormal<T>::TruncatedNormal(T mean, T stddev)
    : TruncatedNormal(mean, stddev, mean - 2 * stddev, mean + 2 * stddev) {}

template <detail::Real T>
TruncatedNormal<T>::TruncatedNormal(T mean, T stddev, T low, T high) {
  const auto refuse = [&](const char* remedy) {
    fail_input("TruncatedNormal({}, {}, {}, {}): give {}", mean, stddev, low, high, remedy);
  };
  if (!std::isfinite(mean) || !std::isfinite(stddev) || stddev <= 0) {
    refuse("a finite mean and a finite standard deviation above 0");
  }
  if (!(low <= high)) refuse("a low bound that is not above the high one");

  // Probabilities are finest near 0, so an interval that leans to the upper tail is mirrored.
  const double z_low = (double{low} - mean) / stddev;
  const double z_high = (double{high} - mean) / stddev;
  if (z_low > 30 || z_high < -30) refuse("bounds that come within 30 deviations of the mean");
  const bool mirrored = z_low > -z_high;
  const double last = probability_below(mirrored ? -z_low : z_high);
  // An unbounded interval starts half a step above probability 0, whose quantile is infinite.
  const double first = std::max(probability_below(mirrored ? -z_high : z_low), last * 0x1p-54);
  this->map = {.probability = {.low = first, .width = last - first, .last = last},
               .normal = {.mean = mean, .stddev = mirrored ? -stddev : stddev},
               .low = low,
               .high = high};
}

Bernoulli::Bernoulli(double probability) {
  if (std::isnan(probability) || probability < 0 || probability > 1) {
    fail_input("Bernoulli({}): give a probability from 0 to 1", probability);
  }
  map = {.threshold = (static_cast<std::uint64_t>(probability * 0x1p33) + 1) / 2};
}

template struct Uniform<float>;
template struct Uniform<double>;
template struct Normal<float>;
template struct Normal<double>;
template struct TruncatedNormal<float>;
template struct TruncatedNormal<double>;

}  // namespace distinit
