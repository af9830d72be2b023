// Fits a linear model to made-up samples, and prints the fingerprint of its weights.

#include <cstdio>
#include <distinit/distinit.hpp>
#include <vector>

namespace {

constexpr int features = 64;
constexpr int leaves = 8;

std::vector<float> backward(distinit::RandomStream stream, const std::vector<float>& weights) {
  std::vector<float> sample(features);
  stream.fill(sample, distinit::Normal(0.0F, 1.0F));
  float error = 0;
  for (int i = 0; i < features; ++i) error += (weights[i] - 1) * sample[i];
  for (float& value : sample) value *= error;
  return sample;
}

}  // namespace

int main(int argc, char** argv) {
  auto& dist = distinit::dist_init(distinit::Flags(argc, argv), {.deterministic = true});
  const distinit::RandomStream samples(dist, "samples");
  distinit::Audit audit(dist);
  distinit::TreeSum<float> gradient(dist, leaves, features);
  std::vector<float> weights(features);
  std::vector<float> total(features);

  for (int step = 0; step < 10; ++step) {
    for (const int leaf : gradient.my_leaves()) {
      gradient.add(leaf, backward(samples.for_leaf(step, leaf), weights));
    }
    gradient.finish(total);
    for (int i = 0; i < features; ++i) weights[i] -= 0.05F * total[i] / leaves;
    audit.replicated(step, "weights", weights);
  }
  if (dist.rank() == 0) std::printf("weights %s\n", distinit::fingerprint(weights).hex().c_str());
}
