// Prints, as a JSON object, what test_values.py must compute from Python.

#include <fmt/format.h>

#include <distinit/distinit.hpp>
#include <numeric>
#include <string>
#include <vector>

namespace {

using namespace distinit;

constexpr std::size_t count = 1000;
constexpr int leaves = 5;

template <class Distribution>
auto drawn(RandomStream stream, const Distribution& distribution) {
  std::vector<typename Distribution::value_type> values(count);
  stream.fill(values, distribution);
  return values;
}

template <class T>
std::vector<T> summed(const Context& dist, const auto& leaf_values) {
  TreeSum<T> sum(dist, leaves, count);
  for (const int leaf : sum.my_leaves()) sum.add(leaf, leaf_values(leaf));
  std::vector<T> total(count);
  sum.finish(total);
  return total;
}

}  // namespace

int main() {
  const Context& dist = dist_init({.seed = 42});
  const RandomStream stream(dist, "twin");
  std::string fields;
  const auto put = [&](std::string_view name, const auto& values) {
    fields += fmt::format(R"(,"{}":"{}")", name, fingerprint(values).hex());
  };

  put("uniform", drawn(stream, Uniform(-1.0F, 3.0F)));
  put("normal", drawn(stream.for_sample(1, 2), Normal(0.5, 2.0)));
  put("truncated", drawn(stream.for_seed(3), TruncatedNormal(0.0F, 0.02F)));
  put("bounded", drawn(stream.for_rank(4), TruncatedNormal(0.0, 1.0, 0.5, 4.0)));
  put("integers", drawn(stream.for_seed(5).for_leaf(6, 7), UniformInt(-5, 1000)));
  put("mask", drawn(stream, Bernoulli(0.9)));

  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  RandomStream(stream).shuffle(order);
  put("order", order);
  put("samples", Sampler(dist, {.samples = 100, .batch_size = 30, .leaves = 4}).samples(9, 2));

  put("float32", summed<float>(dist, [&](int leaf) {
        return drawn(stream.for_leaf(0, leaf), Normal<float>());
      }));
  put("float64", summed<double>(dist, [&](int leaf) {
        return drawn(stream.for_leaf(0, leaf), Normal<double>());
      }));
  const std::vector<double> terms = drawn(stream, Normal<double>());
  put("exact", std::vector{exact_sum(dist, std::span(terms))});
  fmt::print("{{{}}}\n", fields.substr(1));
}
