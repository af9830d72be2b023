// Sums gradients on the GPU and on the CPU, and prints both fingerprints. It needs none of
// LibTorch's own kernels, so it also runs on the mock GPUs.

#include <torch/csrc/autograd/custom_function.h>

#include <distinit/cuda.hpp>
#include <distinit/distinit.hpp>
#include <distinit/torch.hpp>
#include <iostream>

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Its gradient is drawn on the host.
struct Drawn : torch::autograd::Function<Drawn> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& parameter) {
    context->saved_data["values"] = at::randn(parameter.sizes()).to(parameter.options());
    return at::zeros({});
  }

  static variable_list backward(AutogradContext* context, const variable_list& /*gradients*/) {
    return {context->saved_data["values"].toTensor()};
  }
};

distinit::Fingerprint sum_on(const distinit::Context& dist, at::Device device) {
  distinit::torch::NamedTensors parameters;
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kDouble})
    parameters.push_back(
        {c10::toString(type), at::ones({301, 7}, type).to(device).requires_grad_()});
  distinit::torch::GradientSum sum(dist, parameters, 5, {.overlap = true});

  distinit::Audit audit(dist);
  distinit::torch::NamedTensors gradients;
  for (int step = 0; step < 3; ++step) {
    sum.compute(step, [&](int /*leaf*/) {
      for (const auto& [name, tensor] : parameters) Drawn::apply(tensor).backward();
    });
    distinit::torch::audit_replicated(audit, step, "weights", parameters);
    for (const auto& [name, tensor] : parameters)
      gradients.push_back({name, tensor.mutable_grad().detach_()});
  }
  return distinit::torch::fingerprint(gradients);
}

int main(int argc, char** argv) try {
  const distinit::Context& dist =
      distinit::dist_init(distinit::Flags(argc, argv), distinit::Options());
  const at::Device device = distinit::torch::init(dist);
  int nccl = 0;
  ncclGetVersion(&nccl);
  const distinit::Fingerprint total = sum_on(dist, device);
  if (dist.rank() == 0)
    std::cout << device << " with NCCL " << nccl << "\nweights " << total.hex() << '\n';
} catch (const std::exception& error) {
  return distinit::report_failure(error);
}
