// Prints a digest of many draws of each kind. Tests build it in several ways and compare.

#include <bit>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <distinit/sampler.hpp>
#include <numeric>
#include <vector>

namespace {

template <class T>
void print_digest(const char* name, const std::vector<T>& values) {
  std::uint64_t digest = 0;
  for (const T& value : values) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    digest = std::rotl((digest ^ bits) * 0x9E3779B97F4A7C15, 31);
  }
  std::printf("%s %016" PRIx64 "\n", name, digest);
}

/// Half in bulk and half one by one.
template <class Distribution>
void print_draws(const char* name, const Distribution& distribution) {
  distinit::RandomStream stream(42, name);
  std::vector<typename Distribution::value_type> values(50'000);
  stream.fill(values, distribution);
  while (values.size() < 100'000) values.push_back(stream.draw(distribution));
  print_digest(name, values);
}

}  // namespace

int main() {
  using namespace distinit;
  print_draws("uniform-float", Uniform(-0.3F, 0.9F));
  print_draws("uniform-double", Uniform(-0.3, 0.9));
  print_draws("uniform-int", UniformInt(-7, 10'000'000'000));
  print_draws("normal-float", Normal(0.1F, 0.02F));
  print_draws("normal-double", Normal(0.1, 0.02));
  print_draws("truncated-float", TruncatedNormal(0.1F, 0.02F));
  print_draws("truncated-double", TruncatedNormal(0.1, 0.3, 1.9, 5.0));
  print_draws("bernoulli", Bernoulli(0.9));

  std::vector<std::int64_t> order(10'000);
  std::iota(order.begin(), order.end(), 0);
  RandomStream(42, "shuffle").shuffle(order);
  print_digest("shuffle", order);
  print_digest("sampler",
               Sampler(42, {.samples = 25'000, .batch_size = 3'200, .leaves = 3}).samples(9, 1));
}
