// Benchmarks of single-threaded work: fingerprints, exact sums and random draws.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <distinit/distinit.hpp>
#include <numeric>
#include <random>

#include "bench/race.hpp"

namespace distinit::bench {
namespace {

constexpr std::size_t sixteen_million = std::size_t{16} << 20U;

Row fingerprint_row(int rounds) {
  std::vector<float> source(4 * sixteen_million);
  std::vector<float> copy(source.size());
  RandomStream(1, "bytes").fill(source, Normal(0.0F, 1.0F));
  Fingerprint result;
  const Row row = race(
      "fingerprint of 256 MiB", "memcpy", rounds,
      [&] { return seconds_of([&] { result = fingerprint(source); }); },
      [&] {
        return seconds_of(
            [&] { std::memcpy(copy.data(), source.data(), source.size() * sizeof(float)); });
      });
  require(result == fingerprint(copy), row.work);
  return row;
}

Row exact_sum_row(int rounds) {
  const Context& dist = dist_init();
  std::vector<double> values(sixteen_million);
  RandomStream(1, "terms").fill(values, Normal(0.0, 1.0));
  double exact = 0;
  double plain = 0;
  const Row row = race(
      "exact_sum of 16M doubles", "a plain serial loop", rounds,
      [&] { return seconds_of([&] { exact = exact_sum(dist, values); }); },
      [&] {
        return seconds_of([&] { plain = std::accumulate(values.begin(), values.end(), 0.0); });
      });
  require(std::abs(exact / dist.size() - plain) < 1e-6, row.work);
  return row;
}

Row normal_row(int rounds) {
  std::vector<float> values(sixteen_million);
  const auto contender = [&](auto draw) {
    return [&, draw] {
      const double seconds = seconds_of(draw);
      const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
      require(std::abs(squares / sixteen_million - 1) < 0.01, "drawing normal floats");
      std::ranges::fill(values, 0.0F);
      return seconds;
    };
  };
  return race("16M normal floats", "std::mt19937 with std::normal_distribution", rounds,
              contender([&] { RandomStream(1, "normal").fill(values, Normal(0.0F, 1.0F)); }),
              contender([&] {
                std::mt19937 generator(1);
                std::normal_distribution<float> normal;
                for (float& value : values) value = normal(generator);
              }));
}

}  // namespace

std::vector<Row> serial_rows(int rounds) {
  return {fingerprint_row(rounds), exact_sum_row(rounds), normal_row(rounds)};
}

}  // namespace distinit::bench
