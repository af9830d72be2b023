#include <algorithm>
#include <bit>
#include <distinit/distinit.hpp>
#include <numeric>

#include "support/catch.hpp"
#include "support/exact_reference.hpp"
#include "support/job.hpp"

namespace distinit::test {
namespace {

/// This rank's part of `values`, cut at random places. It may be empty.
template <class T>
std::span<const T> random_share(const std::vector<T>& values, RandomStream stream) {
  std::vector<std::int64_t> cuts(job().size() - 1);
  stream.fill(cuts, UniformInt(0, std::ssize(values) + 1));
  cuts.insert(cuts.end(), {0, std::ssize(values)});
  std::ranges::sort(cuts);
  return {values.begin() + cuts[job().rank()], values.begin() + cuts[job().rank() + 1]};
}

bool has_highest_rank() { return job().rank() == job().size() - 1; }

TEST_CASE("exact_sum equals the reference over random splits") {
  int plain_sums_that_differ = 0;
  for (int trial = 0; trial < 40; ++trial) {
    RandomStream stream = RandomStream(job(), "exact").for_seed(trial);
    auto values = hard_values<double>(stream.for_seed(0), 2 << trial % 14);
    values.push_back(0);  // Zeros alone would have a sign, which the reference does not keep.
    const double expected = reference_exact_sum<double>(values);
    stream.shuffle(values);
    const double sum = exact_sum(job(), random_share(values, stream));
    CHECK(std::bit_cast<std::uint64_t>(sum) == std::bit_cast<std::uint64_t>(expected));
    plain_sums_that_differ += std::accumulate(values.begin(), values.end(), 0.0) != expected;
  }
  CHECK(plain_sums_that_differ > 0);
}

TEST_CASE("some ranks may give exact_sum floats, and others doubles") {
  const RandomStream stream(job(), "mixed");
  const auto values = hard_values<float>(stream.for_seed(0), 5000);
  const auto floats = random_share(values, stream);
  const std::vector<double> doubles(floats.begin(), floats.end());
  const double sum = job().rank() % 2 == 0 ? exact_sum(job(), floats, "mixed")
                                           : exact_sum(job(), doubles, "mixed");
  CHECK(sum == reference_exact_sum<float>(values));
}

TEST_CASE("exact_sum carries special values and overflow from one rank to another") {
  const auto sum_of = [](const std::vector<double>& first, const std::vector<double>& last) {
    std::vector<double> mine = job().rank() == 0 ? first : std::vector<double>();
    if (has_highest_rank()) mine.insert(mine.end(), last.begin(), last.end());
    return exact_sum(job(), mine);
  };
  const double infinity = std::numeric_limits<double>::infinity();
  const double most = std::numeric_limits<double>::max();
  CHECK(sum_of({most, most, 0x1p-1074}, {-most, -most}) == 0x1p-1074);
  CHECK(sum_of({1}, {-infinity}) == -infinity);
  CHECK(std::isnan(sum_of({infinity}, {-infinity})));
  CHECK(std::signbit(sum_of({}, {-0.0})));
  CHECK_FALSE(std::signbit(sum_of({0.0}, {-0.0})));
  CHECK(std::bit_cast<std::uint64_t>(sum_of({}, {})) == 0);
}

TEST_CASE("a mean is over tokens, not a mean of the leaves' means") {
  // Leaf n holds n + 1 tokens, each with a loss of n.
  std::vector<float> losses;
  std::vector<double> tokens;
  std::vector<double> means;
  for (const int leaf : leaves_of(job(), 5)) {
    losses.insert(losses.end(), leaf + 1, static_cast<float>(leaf));
    tokens.push_back(leaf + 1);
    means.push_back(leaf);
  }
  const double total = exact_sum(job(), losses);
  CHECK(total / exact_sum(job(), tokens) == 40.0 / 15);
  CHECK(exact_sum(job(), means) / 5 == 2);
}

TEST_CASE("two different exact sums do not pass for each other") {
  if (job().size() == 1) return;
  const std::vector<double> one{1};
  const auto mismatched = [&] {
    if (has_highest_rank()) return exact_sum(job(), one);
    return exact_sum(job(), one);
  };
  CHECK_THROWS_WITH(mismatched(), contains("exact_sum"));
}

}  // namespace
}  // namespace distinit::test
