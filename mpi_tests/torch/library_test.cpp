// distinit::torch on several ranks.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <mpi.h>

#include <distinit/torch.hpp>
#include <set>

#include "support/job.hpp"
#include "support/network.hpp"
#include "torch_catch.hpp"

namespace distinit::test {
namespace {

const Context& torch_job() {
  torch::init(job());
  return job();
}

/// How many different values the ranks hold.
int variants_of(const torch::NamedTensors& tensors) {
  const std::uint64_t own = torch::fingerprint(tensors).low;
  std::vector<std::uint64_t> all(job().size());
  MPI_Allgather(&own, 1, MPI_UINT64_T, all.data(), 1, MPI_UINT64_T, job().comm());
  return static_cast<int>(std::set(all.begin(), all.end()).size());
}

at::Tensor dropout_mask() { return at::dropout(at::ones({256}), 0.5, /*train=*/true); }

/// Values of many magnitudes, so that the order of additions shows.
at::Tensor wild_values(at::IntArrayRef shape) { return at::randn(shape).mul(4).exp(); }

at::Tensor tree_total(std::span<const at::Tensor> leaves) {
  if (leaves.size() == 1) return leaves.front();
  const std::size_t half = std::bit_floor(leaves.size() - 1);
  return tree_total(leaves.first(half)) + tree_total(leaves.subspan(half));
}

TEST_CASE("a leaf's draws depend on its step and number alone") {
  const auto mask_of = [](std::int64_t step, int leaf) {
    torch::seed_leaf_in_stream(torch_job(), step, leaf, "");
    return dropout_mask();
  };
  const at::Tensor mask = mask_of(3, 1);
  CHECK(variants_of({{"mask", mask}}) == 1);
  CHECK(variants_of({{"mask", mask_of(3, job().rank())}}) == job().size());
  CHECK_FALSE(mask_of(4, 1).equal(mask));
  CHECK_FALSE(mask_of(1, 3).equal(mask));
  CHECK(mask_of(3, 1).equal(mask));

  // More than the seed's 32 bits went in.
  at::manual_seed(at::globalContext().defaultGenerator(at::kCPU).current_seed());
  CHECK_FALSE(dropout_mask().equal(mask));
}

TEST_CASE("gradients of every type and layout are the tree's sum of the leaves") {
  const int leaves = GENERATE(1, 5, 8);
  const bool overlap = GENERATE(false, true);
  const auto parameter = [](const at::Tensor& values) { return values.requires_grad_(); };
  const torch::NamedTensors parameters{{"float", parameter(at::zeros({300}))},
                                       {"double", parameter(at::zeros({7}, at::kDouble))},
                                       {"bfloat16", parameter(at::zeros({40}, at::kBFloat16))},
                                       {"transposed", parameter(at::zeros({3, 4}).t())},
                                       {"first leaf only", parameter(at::zeros({2}))},
                                       {"unused", parameter(at::zeros({2}))}};
  const auto slope = [&](std::size_t index, int leaf) {
    const at::Tensor& weights = parameters[index].tensor;
    const bool used = index < 4 || (index == 4 && leaf == 0);
    return used ? wild_values(weights.sizes()).to(weights.scalar_type()) : at::Tensor();
  };

  torch::GradientSum gradients(torch_job(), parameters, leaves,
                               {.unused = torch::Unused::zeros, .overlap = overlap});
  for (int step = 0; step < 2; ++step) {
    gradients.compute(step, "", [&](int leaf) {
      for (std::size_t i = 0; i < parameters.size(); ++i) {
        const at::Tensor factor = slope(i, leaf);
        if (factor.defined()) (parameters[i].tensor * factor).sum().backward();
      }
    });

    std::vector<std::vector<at::Tensor>> expected(parameters.size());
    for (int leaf = 0; leaf < leaves; ++leaf) {
      torch::seed_leaf_in_stream(job(), step, leaf, "");
      for (std::size_t i = 0; i < parameters.size(); ++i) {
        const at::Tensor factor = slope(i, leaf);
        const at::Tensor part = factor.defined() ? factor : at::zeros({2});
        expected[i].push_back(part.element_size() == 2 ? part.to(at::kFloat) : part);
      }
    }
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      INFO(parameters[i].name);
      const at::Tensor& gradient = parameters[i].tensor.grad();
      CHECK(gradient.equal(tree_total(expected[i]).to(gradient.scalar_type())));
      CHECK(gradient.strides() == parameters[i].tensor.strides());
    }
    at::Tensor in_a_row = at::zeros({300});
    for (const at::Tensor& part : expected[0]) in_a_row += part;
    if (leaves > 1) CHECK_FALSE(parameters[0].tensor.grad().equal(in_a_row));
  }
}

TEST_CASE("with max_ranks each run of leaves accumulates in place, and the tree adds the runs") {
  const auto [max_ranks, starts] =
      GENERATE(table<int, std::vector<int>>({{1, {0, 8}}, {3, {0, 3, 6, 8}}}));
  const at::Tensor weights = at::zeros({300}).requires_grad_();
  torch::GradientSum gradients(torch_job(), {{"weights", weights}}, 8,
                               {.overlap = true, .max_ranks = max_ranks});
  gradients.compute(0, "", [&](int /*leaf*/) { (weights * wild_values({300})).sum().backward(); });

  std::vector<at::Tensor> leaves;
  std::vector<at::Tensor> runs;
  for (int leaf = 0; leaf < 8; ++leaf) {
    torch::seed_leaf_in_stream(job(), 0, leaf, "");
    if (leaf == starts[runs.size()]) runs.push_back(at::zeros({300}));
    runs.back() += leaves.emplace_back(wild_values({300}));
  }
  CHECK(weights.grad().equal(tree_total(runs)));
  CHECK_FALSE(weights.grad().equal(tree_total(leaves)));
}

TEST_CASE("a gradient that the program holds too is never the sum itself") {
  const at::Tensor weights = at::zeros({3}).requires_grad_();
  const at::Tensor held = at::ones({3});
  torch::GradientSum gradients(torch_job(), {{"weights", weights}}, 1);
  gradients.compute(0, "", [&](int /*leaf*/) { weights.mutable_grad() = held; });
  weights.mutable_grad().mul_(2);
  CHECK(held.equal(at::ones({3})));
  CHECK(weights.grad().equal(at::full({3}, 2.0F)));
}

TEST_CASE("with overlap a gradient leaves within its leaf, and later changes to it still count") {
  using namespace std::chrono_literals;
  if (job().node_count() == 1) return;
  const bool overlap = GENERATE(false, true);
  const at::Tensor weights = at::zeros({1'000'000}).requires_grad_();
  torch::GradientSum gradients(torch_job(), {{"weights", weights}}, job().size(),
                               {.overlap = overlap});
  barrier(job());
  const std::uint64_t enough = bytes_sent_by_host() + 2'000'000;
  gradients.compute(0, "", [&](int /*leaf*/) {
    weights.sum().backward();
    CHECK(host_sends(enough, overlap ? 60s : 100ms) == overlap);
    barrier(job());
    if (job().rank() == 1) weights.grad().data_ptr<float>()[0] = 100;
  });
  CHECK(weights.grad()[0].item<int>() == job().size() + 99);
  CHECK(weights.grad()[1].item<int>() == job().size());
}

TEST_CASE("sparse gradients are summed, frozen parameters left alone, complex ones refused") {
  const at::Tensor table = at::zeros({5, 2}).requires_grad_();
  const at::Tensor frozen = at::zeros({2});
  torch::GradientSum gradients(torch_job(), {{"table", table}, {"frozen", frozen}}, 3);
  gradients.compute(0, "", [&](int leaf) {
    const at::Tensor rows = at::arange(leaf + 1, at::kLong);
    (at::embedding(table, rows, -1, false, /*sparse=*/true) + frozen).sum().backward();
  });
  CHECK(table.grad().select(1, 0).equal(at::arange(3, -2, -1, at::kFloat).clamp_min(0)));
  CHECK_FALSE(frozen.grad().defined());

  const torch::NamedTensors complex{{"z", at::zeros({2}, at::kComplexFloat).requires_grad_()}};
  CHECK_THROWS_WITH(torch::GradientSum(job(), complex, 3), contains("'z', which is ComplexFloat"));
}

TEST_CASE("the sum follows parameters that are frozen, unfrozen or converted between steps") {
  const at::Tensor first = at::ones({2}).requires_grad_();
  const at::Tensor second = at::ones({2});
  torch::GradientSum gradients(torch_job(), {{"first", first}, {"second", second}}, 3);
  const auto backward = [&](int leaf) { ((first + second) * (leaf + 1)).sum().backward(); };
  gradients.compute(0, "", backward);
  first.requires_grad_(false);
  second.set_data(second.to(at::kDouble));
  second.requires_grad_();
  gradients.compute(1, "", backward);
  CHECK_FALSE(first.grad().defined());
  REQUIRE(second.grad().defined());
  CHECK(second.grad().equal(at::full({2}, 6, at::kDouble)));
}

TEST_CASE("unfreezing inside a leaf is an error on every rank") {
  const at::Tensor late = at::ones({2});
  torch::GradientSum gradients(torch_job(), {{"late", late}}, 1);
  CHECK_THROWS_WITH(gradients.compute(0, "", [&](int) { late.requires_grad_().sum().backward(); }),
                    contains("'late' got a gradient, but was frozen"));
}

TEST_CASE("a step leaves the generator alone, and its passes can name their streams") {
  const at::Tensor unused = at::ones({1}).requires_grad_();
  torch::GradientSum gradients(torch_job(), {{"unused", unused}}, job().size());
  const auto state = [] { return at::globalContext().defaultGenerator(at::kCPU).get_state(); };
  const at::Tensor before = state();
  std::vector<at::Tensor> masks;
  const auto draw = [&](int /*leaf*/) { masks.push_back(dropout_mask()); };
  gradients.compute(9, draw);
  gradients.compute(9, "", draw);
  gradients.compute(9, "other", draw);
  CHECK_THROWS_WITH(gradients.compute(9, draw), contains("step 9 is seeded a second time"));
  CHECK(state().equal(before));
  CHECK(masks.at(0).equal(masks.at(1)));
  CHECK_FALSE(masks.at(0).equal(masks.at(2)));
  CHECK_FALSE(unused.grad().defined());
}

TEST_CASE("a tensor without values on one rank is an error on all, and a conjugate is resolved") {
  const bool is_odd = torch_job().rank() == job().size() - 1;
  const at::Tensor freed = at::ones({4});
  if (is_odd) freed.storage().unsafeGetStorageImpl()->reset();
  CHECK_THROWS_WITH(torch::broadcast(job(), {{"freed", freed}}), contains("'freed' has no memory"));
  Audit audit(job());
  CHECK_THROWS_WITH(torch::audit_replicated(audit, 0, "", {{"freed", freed}}),
                    contains("'freed' has no memory"));

  const at::Tensor z = at::full({1}, c10::complex<float>(1, 2), at::kComplexFloat);
  CHECK(torch::fingerprint({{"z", z.conj()}}) == fingerprint(std::vector<float>{1, -2}));
}

TEST_CASE("a broadcast reaches tensors of any layout, and refuses other shapes") {
  const int root = torch_job().size() - 1;
  const auto tensors_of = [](int rank) {
    return torch::NamedTensors{{"weights", at::full({3}, rank, at::kFloat).requires_grad_()},
                               {"strided", at::arange(12, at::kLong).add(rank).view({3, 4}).t()},
                               {"empty", at::zeros({0})},
                               {"undefined", at::Tensor()}};
  };
  const torch::NamedTensors tensors = tensors_of(job().rank());
  CHECK(variants_of(tensors) == job().size());
  torch::broadcast(job(), tensors, root);
  CHECK(torch::fingerprint(tensors) == torch::fingerprint(tensors_of(root)));

  if (job().size() == 1) return;
  const at::Tensor matrix = job().rank() == 1 ? at::zeros({2, 3}) : at::zeros({3, 2});
  CHECK_THROWS_WITH(torch::broadcast(job(), {{"matrix", matrix}}), contains("matrix Float[2, 3]"));
}

TEST_CASE("views keep a tensor's type, shape and order, and copy only what they must") {
  const at::Tensor matrix = at::arange(6, at::kShort).view({2, 3});
  const torch::HostTensors host(
      {{"plain", matrix}, {"turned", matrix.t()}, {"z", at::zeros({2}, at::kComplexFloat)}});
  CHECK(host.views()[0].data.data() == matrix.data_ptr());
  CHECK(host.views()[1].dtype == DType::int16);
  CHECK(host.views()[1].shape == std::vector<std::int64_t>{3, 2});
  CHECK(fingerprint(host.views()[1].data) == fingerprint(std::vector<short>{0, 3, 1, 4, 2, 5}));
  CHECK(host.views()[2].shape == std::vector<std::int64_t>{2, 8});
}

/// With the two functions that distinit needs of a `torch::nn::Module`.
struct TinyModule {
  struct Item {
    std::string name;
    at::Tensor tensor;
    [[nodiscard]] const std::string& key() const { return name; }
    [[nodiscard]] const at::Tensor& value() const { return tensor; }
  };
  at::Tensor weight = at::rand({4}).requires_grad_();
  at::Tensor running_mean = at::rand({4});

  [[nodiscard]] std::vector<Item> named_parameters() const { return {{"weight", weight}}; }
  [[nodiscard]] std::vector<Item> named_buffers() const { return {{"running_mean", running_mean}}; }
};

TEST_CASE("one seed gives equal weights and different dropout masks") {
  torch::detail::seed_generators(torch_job(), job().seed());  // As init() left it.
  const TinyModule module;
  CHECK(variants_of(torch::state_of(module)) == job().size());
  torch::broadcast_parameters(job(), module);
  CHECK(variants_of(torch::state_of(module)) == 1);
  CHECK(variants_of({{"mask", dropout_mask()}}) == job().size());
}

TEST_CASE("the audit of a module names the tensor, rank and element that differ") {
  Audit audit(torch_job());
  const TinyModule module;
  torch::broadcast_parameters(job(), module);
  CHECK_NOTHROW(torch::audit_module(audit, 0, module));
  module.weight.sum().backward();
  CHECK_NOTHROW(torch::audit_module(audit, 1, module));
  if (job().size() == 1) return;

  if (job().rank() == 1) module.running_mean.view(at::kInt)[2].bitwise_xor_(1);
  CHECK_THROWS_WITH(torch::audit_module(audit, 2, module), contains("weights/running_mean") &&
                                                               contains("rank 1") &&
                                                               contains("element 2"));
  if (job().rank() == 1) module.weight.grad()[0] = 2;
  CHECK_THROWS_WITH(torch::audit_module(audit, 3, module), contains("gradients/weight"));
}

}  // namespace
}  // namespace distinit::test
