// Fits a linear model to made-up samples. The weights have the same bits on any number of ranks.

#include <distinit/distinit.hpp>
#include <exception>
#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  constexpr int features = 16;
  constexpr int micro_batches = 8;

  // Flags such as --seed 7 override these defaults.
  auto& dist =
      distinit::dist_init(distinit::Flags(argc, argv), {.seed = 42, .deterministic = true});
  const distinit::RandomStream samples(dist, "samples");
  distinit::TreeSum<float> sum(dist, micro_batches, features);
  distinit::Audit audit(dist);

  std::vector<float> weights(features), sample(features), gradient(features), total(features);
  for (int step = 0; step < 50; ++step) {
    for (const int micro_batch : sum.my_leaves()) {
      // The draws depend on the step and the micro-batch, and not on the rank.
      samples.for_leaf(step, micro_batch).fill(sample, distinit::Normal(0.0F, 1.0F));

      float error = 0;  // The true weights are all 1.
      for (int i = 0; i < features; ++i) error += (weights[i] - 1) * sample[i];
      for (int i = 0; i < features; ++i) gradient[i] = error * sample[i];
      sum.add(micro_batch, gradient);
    }
    sum.finish(total);  // Collective: every rank gets the sum over all micro-batches.

    for (int i = 0; i < features; ++i) weights[i] -= 0.1F * total[i] / micro_batches;
    audit.replicated(step, "weights", weights);  // Throws if the ranks' weights differ.
  }

  if (dist.rank() == 0) std::cout << "weights " << distinit::fingerprint(weights).hex() << '\n';
} catch (const std::exception& error) {
  return distinit::report_failure(error);
}
