// Uses the LibTorch layer of distinit 0.1.0. LibTorch's kernels differ among processors, so what is
// printed comes only from multiplying by powers of two and adding two numbers at a time.

#include <torch/torch.h>

#include <distinit/torch.hpp>
#include <functional>
#include <iostream>

namespace {

struct Model : torch::nn::Module {
  torch::Tensor weight = register_parameter("weight", torch::zeros({4, 6}));
  torch::Tensor wide = register_parameter("wide", torch::zeros({5}, torch::kDouble));
  torch::Tensor unused = register_parameter("unused", torch::zeros({3}));
  torch::Tensor count = register_buffer("count", torch::zeros({1}, torch::kLong));
};

template <class T>
torch::Tensor draw_like(const torch::Tensor& like, distinit::RandomStream stream) {
  const torch::Tensor values = torch::empty_like(like);
  stream.fill(std::span(values.data_ptr<T>(), values.numel()), distinit::Normal<T>());
  return values;
}

}  // namespace

int main() {
  auto& dist = distinit::dist_init({.seed = 42, .deterministic = true, .gpus = "none"});
  const torch::Device device = distinit::torch::init(dist);
  const auto show = [&](const char* name, const auto& value) {
    if (dist.rank() == 0) std::cout << name << ": " << value << std::endl;
  };
  show("device", distinit::torch::device(std::cref(dist)));

  Model model;
  model.to(device);
  model.weight.detach().fill_(dist.rank() + 1);
  model.count.fill_(dist.rank() + 5);
  distinit::torch::broadcast_parameters(dist, model);
  distinit::torch::broadcast(dist, {{"count", model.count}}, dist.size() - 1);

  distinit::Audit audit(dist);
  distinit::torch::GradientSum gradients(dist, model, /*leaves=*/7);
  torch::optim::SGD optimizer(model.parameters(), 0.125);
  const distinit::RandomStream inputs(dist, "inputs");
  show("leaves", gradients.my_leaves().size());
  for (int step = 0; step < 3; ++step) {
    gradients.compute(step, [&](int leaf) {
      const torch::Tensor values = draw_like<float>(model.weight, inputs.for_leaf(step, leaf));
      distinit::torch::audit_leaf(audit, step, "inputs", leaf, values);
      (model.weight * values).sum().backward();
      if (leaf % 2 == 0) return;
      (model.wide * draw_like<double>(model.wide, inputs.for_sample(step, leaf))).sum().backward();
    });
    optimizer.step();
    distinit::torch::audit_module(audit, step, model);
    show("state", distinit::torch::fingerprint(distinit::torch::state_of(model)).hex());
  }

  const distinit::torch::NamedTensors parameters = distinit::torch::parameters_of(model);
  distinit::torch::GradientSum listed(std::ref(dist), parameters, 2, "listed");
  listed.compute(3, [&](int) { model.unused.sum().backward(); });
  show("listed", model.unused.grad()[0].item<float>());
  distinit::torch::audit_replicated(audit, 3, "parameters", parameters);
  show("views", distinit::fingerprint(distinit::torch::HostTensors(parameters).views()).hex());

  distinit::torch::seed_leaf(dist, 1, 2);
  const torch::Tensor first = torch::rand({8});
  distinit::torch::seed_leaf(dist, 1, 2);
  show("seeded alike", first.equal(torch::rand({8})));
}
