#include <cstring>
#include <distinit/cuda_random.cuh>

#include "gpu/device_array.hpp"
#include "gpu/measurements.hpp"

namespace distinit::test {
namespace {

template <class Distribution>
void compare(const Context& dist, const std::string& name, const Distribution& distribution) {
  using Value = typename Distribution::value_type;
  RandomStream on_host = RandomStream(dist, name).for_leaf(3, 5);
  on_host.seek(7);
  RandomStream on_device = on_host;

  std::vector<Value> expected(1'000'003);
  DeviceArray<Value> values(dist, expected);
  on_host.fill(std::span(expected), distribution);
  distinit::cuda::fill(on_device, values.span(), distribution, nullptr);
  if (std::memcmp(values.read().data(), expected.data(), values.span().size_bytes()) != 0 ||
      on_device.position() != on_host.position()) {
    throw std::runtime_error(name + " differs between the GPU and the host");
  }
}

}  // namespace

void compare_random_values(const Context& dist) {
  compare(dist, "Uniform<float>", Uniform(-1.5F, 3.0F));
  compare(dist, "Uniform<double>", Uniform(-1.5, 3.0));
  compare(dist, "UniformInt", UniformInt(-5, 30522));
  compare(dist, "Normal<float>", Normal(0.1F, 0.02F));
  compare(dist, "Normal<double>", Normal(0.1, 0.02));
  compare(dist, "TruncatedNormal<float>", TruncatedNormal(0.1F, 0.02F));
  compare(dist, "TruncatedNormal<double>", TruncatedNormal(0.0, 1.0, 3.0, 9.0));
  compare(dist, "Bernoulli", Bernoulli(0.9));
}

}  // namespace distinit::test
