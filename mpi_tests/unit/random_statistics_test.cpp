#include <algorithm>
#include <cmath>
#include <distinit/sampler.hpp>
#include <limits>
#include <map>
#include <numbers>
#include <numeric>
#include <vector>

#include "support/catch.hpp"

namespace distinit::test {
namespace {

/// Whether counts that should be equal pass a two-sided chi-square test. Fair counts fail about 6
/// times in 100,000.
bool looks_even(const std::vector<double>& counts) {
  const auto cells = static_cast<double>(counts.size());
  const double expected = std::accumulate(counts.begin(), counts.end(), 0.0) / cells;
  double chi_square = 0;
  for (const double count : counts) chi_square += std::pow(count - expected, 2) / expected;
  // The cube root is close to normal (Wilson and Hilferty).
  const double variance = 2 / (9 * (cells - 1));
  return std::abs(std::cbrt(chi_square / (cells - 1)) - (1 - variance)) < 4 * std::sqrt(variance);
}

/// Whether draws follow the distribution function `below`, and neighbours are independent.
template <class Distribution, class Function>
bool follows(const Distribution& distribution, const Function& below,
             std::size_t count = 1'000'000) {
  std::vector<typename Distribution::value_type> values(count);
  RandomStream(1, "statistics").fill(values, distribution);
  const auto cell = [&](std::size_t i) {
    return std::clamp(static_cast<int>(below(static_cast<double>(values[i])) * 200), 0, 199);
  };
  std::vector<double> singles(200);
  std::vector<double> pairs(100);
  for (std::size_t i = 0; i < count; i += 2) {
    const int first = cell(i);
    const int second = cell(i + 1);
    ++singles[first];
    ++singles[second];
    ++pairs[first / 20 * 10 + second / 20];
  }
  return looks_even(singles) && looks_even(pairs);
}

double upper_tail(double z) { return std::erfc(z / std::numbers::sqrt2) / 2; }

auto normal_between(double mean, double stddev, double low = -1e9, double high = 1e9) {
  const double first = upper_tail((low - mean) / stddev);
  const double last = upper_tail((high - mean) / stddev);
  return [=](double x) { return (first - upper_tail((x - mean) / stddev)) / (first - last); };
}

/// How far `z` is from the number whose upper tail is `tail`, by one step of Newton's method.
double quantile_error(double z, double tail) {
  const double density = std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi);
  return std::abs(upper_tail(z) - tail) / density;
}

double worst_normal_float_error(std::uint32_t stride_divisor) {
  double worst = 0;
  for (std::uint32_t depth = 0; depth < 1U << 31; depth += 1 + depth / stride_divisor) {
    const double z = Normal().map(depth);
    worst = std::max(worst, quantile_error(z, (depth + 0.5) * 0x1p-32) / z);
  }
  return worst;
}

/// `order(trial)` should give each order of `size` items equally often.
template <class Order>
bool orders_are_even(int size, const Order& order) {
  const auto orders = static_cast<int>(std::lround(std::tgamma(size + 1)));
  std::map<std::vector<std::int64_t>, double> seen;
  for (int trial = 0; trial < 200 * orders; ++trial) ++seen[order(trial)];
  std::vector<double> counts(orders);
  std::ranges::transform(seen, counts.begin(), [](const auto& entry) { return entry.second; });
  return looks_even(counts);
}

TEST_CASE("uniform draws are uniform") {
  CHECK(follows(Uniform(-1.0F, 3.0F), [](double x) { return (x + 1) / 4; }));
  CHECK(follows(Uniform<double>(), [](double x) { return x; }));
  CHECK(follows(UniformInt(-100, 100), [](double x) { return (x + 100.5) / 200; }));
  // Taking a remainder of 64 bits would favour the lower two thirds of this range.
  CHECK(follows(UniformInt(0, 3LL << 61), [](double x) { return x / 0x3p61; }));
  CHECK_FALSE(follows(Uniform(0.0F, 0.99F), [](double x) { return x; }));
}

TEST_CASE("normal draws are normal") {
  CHECK(follows(Normal(1.0F, 2.0F), normal_between(1, 2)));
  CHECK(follows(Normal(1.0, 2.0), normal_between(1, 2)));
  CHECK_FALSE(follows(Normal(1.0F, 2.03F), normal_between(1, 2)));
}

TEST_CASE("normal draws follow the normal distribution closely", "[long]") {
  CHECK(follows(Normal(), normal_between(0, 1), 100'000'000));
  CHECK(worst_normal_float_error(5'000'000) < 5e-7);
}

TEST_CASE("truncated normal draws are right in the middle and far out in either tail") {
  const double infinity = std::numeric_limits<double>::infinity();
  CHECK(follows(TruncatedNormal(1.0F, 0.5F), normal_between(1, 0.5, 0, 2)));
  CHECK(follows(TruncatedNormal(0.0, 1.0, -0.5, infinity), normal_between(0, 1, -0.5)));
  CHECK(follows(TruncatedNormal(0.0, 1.0, 20.0, 21.0), normal_between(0, 1, 20, 21)));
  const auto mirror_image = normal_between(0, 1, 9);
  CHECK(follows(TruncatedNormal(0.0, 1.0, -infinity, -9.0),
                [&](double x) { return 1 - mirror_image(-x); }));
  CHECK_FALSE(follows(Normal(1.0F, 0.5F), normal_between(1, 0.5, 0, 2)));
}

TEST_CASE("normal draws are the quantiles that their bits stand for, out to the last one") {
  CHECK(worst_normal_float_error(20'000) < 5e-7);
  double worst = 0;
  for (std::uint64_t depth = 0; depth < 1ULL << 63; depth += 1 + depth / 5000) {
    const double z = Normal<double>().map(depth);
    const double tail = (static_cast<double>(depth) + 0.5) * 0x1p-64;
    worst = std::max(worst, quantile_error(z, tail) / std::max(z, 1.0));
  }
  CHECK(worst < 2e-15);
}

TEST_CASE("Bernoulli draws have their probability") {
  const double probability = GENERATE(0.0, 0.001, 0.1, 0.5, 1.0);
  std::vector<std::uint8_t> mask(1'000'000);
  RandomStream(1, "mask").fill(mask, Bernoulli(probability));
  const double ones = std::accumulate(mask.begin(), mask.end(), 0.0);
  CHECK(std::abs(ones - 1e6 * probability) <= 4 * std::sqrt(1e6 * probability * (1 - probability)));
}

TEST_CASE("neighbouring streams, and draws of different widths, are independent") {
  const auto independent = [](const auto& two_draws) {
    std::vector<double> counts(256);
    for (int i = 0; i < 50'000; ++i) {
      const auto [first, second] = two_draws(i);
      const std::size_t cell = first % 16 * 16 + second % 16;
      ++counts[cell];
    }
    return looks_even(counts);
  };
  RandomStream stream(1, "noise");
  CHECK(independent([](int i) {
    return std::pair(RandomStream(2LL * i, "")(), RandomStream(2LL * i + 1, "")());
  }));
  CHECK(independent(
      [&](int i) { return std::pair(stream.for_leaf(i, 0)(), stream.for_leaf(i, 1)()); }));
  // Without a sequence for each width, the double at 1 would share bits with the float at 3.
  CHECK(independent([&](int i) {
    const RandomStream own = stream.for_seed(i);
    return std::pair(static_cast<int>(own.peek(1, Uniform(0.0, 16.0))),
                     static_cast<int>(own.peek(3, Uniform(0.0F, 16.0F))));
  }));
  CHECK_FALSE(
      independent([&](int i) { return std::pair(stream.for_seed(i)(), stream.for_seed(i)()); }));
}

TEST_CASE("shuffles and the sampler give every order equally often") {
  const int size = GENERATE(3, 4, 5);
  CHECK(orders_are_even(size, [&](int trial) {
    std::vector<std::int64_t> items(size);
    std::iota(items.begin(), items.end(), 0);
    RandomStream(1, "shuffle").for_seed(trial).shuffle(items);
    return items;
  }));
  const Sampler sampler(1, {.samples = size, .batch_size = size});
  CHECK(orders_are_even(size, [&](int epoch) { return sampler.samples(epoch, 0); }));
}

TEST_CASE("the sampler spreads samples evenly, and neighbours are unrelated") {
  const std::int64_t size = GENERATE(256, 257, 25'000, 10'000'000'000);
  const Sampler sampler(1, {.samples = size, .batch_size = 1});
  std::vector<double> places(size <= 257 ? size : 200);
  std::vector<double> gaps(size <= 257 ? size - 1 : 256);
  for (int epoch = 0; epoch < 200'000; ++epoch) {
    const std::int64_t first = sampler.sample_at(epoch, 0);
    const std::int64_t gap = (sampler.sample_at(epoch, 1) - first + size) % size;
    ++places[first * std::ssize(places) / size];
    ++gaps[(gap - 1) % std::ssize(gaps)];
  }
  CHECK(looks_even(places));
  CHECK(looks_even(gaps));
}

}  // namespace
}  // namespace distinit::test
