// Leaves that write to a LibTorch model. A step computes what DDP would on one device for each.

#include <ATen/TensorOperators.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <distinit/torch.hpp>
#include <random>

#include "support/job.hpp"
#include "torch_catch.hpp"

namespace distinit::test {
namespace {

/// Each of its tensors is written in a way of its own, from some step on, in some of the leaves.
struct Writer : ::torch::nn::Module {
  enum class Way { none, in_place, through_pointer, set_data, resize, count };

  explicit Writer(unsigned seed) {
    at::manual_seed(seed);
    tensors = {register_parameter("weight", at::randn({3, 3}).t()),
               register_parameter("frozen", at::randn({3}, at::kDouble), /*requires_grad=*/false),
               register_buffer("table", at::randn({4, 6}).slice(1, 0, 6, 2)),
               register_buffer("flags", at::zeros({3}, at::kByte))};
    std::mt19937 choices(seed);
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const auto way = static_cast<Way>(choices() % static_cast<int>(Way::count));
      // A trained parameter must keep its shape.
      ways.push_back(index == 0 && way == Way::resize ? Way::in_place : way);
      first_steps.push_back(static_cast<int>(choices() % 3));
    }
    ways[2] = ways[2] == Way::none ? Way::in_place : ways[2];
  }

  void write(const at::Tensor& tensor, Way way, const at::Tensor& value) {
    if (way == Way::in_place) tensor.variable_data().copy_(value);
    if (way == Way::through_pointer) *static_cast<std::uint8_t*>(tensor.data_ptr()) += 1;
    if (way == Way::set_data) tensor.set_data(value);
    if (way == Way::resize)
      tensor.set_data(value.flatten().repeat({2}).slice(0, 0, value.numel() + 1));
  }

  at::Tensor loss(int step) {
    const at::Tensor inputs = at::randn({4, 3});
    at::Tensor shift = at::zeros({});
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const at::Tensor& tensor = tensors[index];
      if (step >= first_steps[index] && at::rand({}).item<float>() < 0.7F) {
        write(tensor, ways[index],
              (tensor.detach() * 0.5 + inputs.abs().mean() * 9).to(tensor.scalar_type()));
      }
      shift = shift + tensor.detach().to(at::kFloat).contiguous().sum();
    }
    return (inputs.mm(tensors[0]) / 9 + shift.sin()).tanh().square().sum();
  }

  void update(const at::Tensor& gradient) { tensors[0].variable_data().sub_(gradient * 0.125); }

  std::vector<at::Tensor> tensors;
  std::vector<Way> ways;
  std::vector<int> first_steps;
};

at::Tensor sum_in_tree(std::span<const at::Tensor> leaves) {
  if (leaves.size() == 1) return leaves.front();
  const std::size_t half = std::bit_floor(leaves.size() - 1);
  return sum_in_tree(leaves.first(half)) + sum_in_tree(leaves.subspan(half));
}

/// Runs every leaf on this rank. With `has_a_device_each`, each leaf has a model of its own, and
/// leaf 0's goes on.
Fingerprint train_serially(unsigned seed, int leaves, int steps, bool has_a_device_each) {
  auto model = std::make_shared<Writer>(seed);
  for (int step = 0; step < steps; ++step) {
    std::vector<at::Tensor> gradients(leaves);
    std::shared_ptr<Writer> first = model;
    for (int leaf = 0; leaf < leaves; ++leaf) {
      const auto replica = has_a_device_each ? std::make_shared<Writer>(seed) : model;
      for (std::size_t index = 0; has_a_device_each && index < model->tensors.size(); ++index)
        replica->tensors[index].set_data(model->tensors[index].detach().clone());
      torch::seed_leaf_in_stream(job(), step, leaf, "");
      replica->loss(step).backward();
      gradients[leaf] = std::exchange(replica->tensors[0].mutable_grad(), {});
      if (leaf == 0) first = replica;
    }
    model = first;
    model->update(sum_in_tree(gradients));
  }
  return torch::fingerprint(torch::state_of(*model));
}

TEST_CASE("any write gives the model of one device for each leaf") {
  constexpr int steps = 4;
  torch::init(job());
  for (unsigned seed = 0; seed < 24; ++seed) {
    INFO("seed " << seed);
    const int leaves = 2 + static_cast<int>(seed % 5);
    const auto model = std::make_shared<Writer>(seed);
    torch::GradientSum gradients(job(), *model, leaves, {.overlap = seed % 2 == 0});
    for (int step = 0; step < steps; ++step) {
      gradients.compute(step, "", [&](int /*leaf*/) { model->loss(step).backward(); });
      model->update(model->tensors[0].grad());
    }
    const Fingerprint ours = torch::fingerprint(torch::state_of(*model));
    CHECK(ours == train_serially(seed, leaves, steps, /*has_a_device_each=*/true));
    CHECK(ours != train_serially(seed, leaves, steps, /*has_a_device_each=*/false));
  }
}

TEST_CASE("running statistics take in all leaves, with the same bits as on one rank") {
  namespace nn = ::torch::nn;
  torch::init(job());
  const auto make = [] {
    const auto model = std::make_shared<nn::Module>();
    model->register_module("usual", nn::BatchNorm1d(3));
    model->register_module("average", nn::BatchNorm1d(nn::BatchNormOptions(3).momentum({})));
    model->register_module(
        "instance", nn::InstanceNorm1d(nn::InstanceNormOptions(3).track_running_stats(true)));
    return model;
  };
  const auto run_leaf = [](nn::Module& model, int leaf) {
    const at::Tensor inputs = at::randn({4, 3, 2}) + leaf;
    for (const auto& layer : model.children()) {
      auto* const batch_norm = layer->as<nn::BatchNorm1d>();
      batch_norm != nullptr ? batch_norm->forward(inputs)
                            : layer->as<nn::InstanceNorm1d>()->forward(inputs);
    }
  };
  const auto train_on = [&](const Group& group) {
    const auto model = make();
    torch::GradientSum gradients(group, *model, 5);
    for (int step = 0; step < 2; ++step)
      gradients.compute(step, "", [&](int leaf) { run_leaf(*model, leaf); });
    return torch::state_of(*model);
  };
  const auto plain = make();
  for (int turn = 0; turn < 10; ++turn) {
    torch::seed_leaf_in_stream(job(), turn / 5, turn % 5, "");
    run_leaf(*plain, turn % 5);
  }

  const torch::NamedTensors ours = train_on(job());
  CHECK(torch::fingerprint(ours) == torch::fingerprint(train_on(job().split(job().rank()))));
  CHECK(torch::fingerprint(ours) != torch::fingerprint(torch::state_of(*make())));
  const torch::NamedTensors expected = torch::state_of(*plain);
  for (std::size_t index = 0; index < ours.size(); ++index) {
    INFO(ours[index].name);
    CHECK(ours[index].tensor.allclose(expected[index].tensor, 1e-5, 1e-6));
  }
}

TEST_CASE("a step that would be wrong throws on every rank, and sets no gradient") {
  torch::init(job());
  const auto model = std::make_shared<::torch::nn::Module>();
  const at::Tensor weight = model->register_parameter("weight", at::zeros({2}));
  torch::GradientSum gradients(job(), *model, 2 * job().size());

  CHECK_THROWS_WITH(gradients.compute(0, "", [&](int /*leaf*/) { barrier(job()); }),
                    contains("barrier") && contains("exactly one micro-batch"));
  const auto convert = [&](int /*leaf*/) { weight.set_data(weight.to(at::kDouble)); };
  CHECK_THROWS_WITH(gradients.compute(0, "", convert), contains("'weight' was converted"));
  if (job().size() == 1) return;
  weight.variable_data()[1] = job().rank();
  CHECK_THROWS_WITH(gradients.compute(0, "", [&](int /*leaf*/) { weight.sum().backward(); }),
                    contains("'weight' differs") && contains("broadcast_parameters"));
  CHECK_FALSE(weight.grad().defined());
}

}  // namespace
}  // namespace distinit::test
