// Trains a small network with LibTorch. The weights have the same bits on any number of ranks.
// It uses bare tensors, which compile quickly; ../torch.md has the loop for a torch::nn::Module.

#include <ATen/core/ivalue.h>  // First, for Clang with LibTorch 1.13.
#include <ATen/ops/dropout.h>
#include <ATen/ops/randn.h>

#include <distinit/torch.hpp>
#include <exception>
#include <iostream>

int main(int argc, char** argv) try {
  auto& dist =
      distinit::dist_init(distinit::Flags(argc, argv), {.seed = 42, .deterministic = true});
  const at::Device device = distinit::torch::init(dist);

  const at::Tensor hidden = at::randn({16, 32}, device).mul(0.1).requires_grad_();
  const at::Tensor output = at::randn({32, 1}, device).mul(0.1).requires_grad_();
  const distinit::torch::NamedTensors parameters{{"hidden", hidden}, {"output", output}};
  distinit::torch::broadcast(dist, parameters);  // Each rank drew from its own seed.

  distinit::torch::GradientSum gradients(dist, parameters, /*leaves=*/8);
  distinit::Audit audit(dist);

  for (int step = 0; step < 20; ++step) {
    // LibTorch is reseeded for each of this rank's micro-batches, which have 4 samples out of 32.
    gradients.compute(step, [&](int /*micro_batch*/) {
      const at::Tensor inputs = at::randn({4, 16}, device);
      const at::Tensor features = at::dropout(inputs.mm(hidden).relu(), 0.1, /*train=*/true);
      const at::Tensor errors = features.mm(output).sub(inputs.sum(1, /*keepdim=*/true));
      errors.square().sum().div(32).backward();
    });
    // Each grad() is now the sum over all micro-batches.
    for (const auto& [name, weights] : parameters) weights.detach().sub_(weights.grad(), 0.05);
    distinit::torch::audit_replicated(audit, step, "weights", parameters);
  }

  const distinit::Fingerprint fingerprint = distinit::torch::fingerprint(parameters);
  if (dist.rank() == 0) std::cout << "weights " << fingerprint.hex() << '\n';
} catch (const std::exception& error) {
  return distinit::report_failure(error);
}
