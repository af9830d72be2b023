// LibTorch's start-up, and the trainer's model and checkpoints, within one process.

#include <dlfcn.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/adamw.h>

#include <cmath>
#include <distinit/torch.hpp>
#include <thread>

#include "licenses.hpp"
#include "support/scratch.hpp"
#include "trainer/bert.hpp"
#include "trainer/checkpoint.hpp"
#include "trainer/optimizer.hpp"
#include "trainer/safetensors.hpp"
#include "trainer/train.hpp"
// Last, as it explains.
#include "torch_catch.hpp"

namespace distinit::test {
namespace {

const Context& job_of_one() { return dist_init({.seed = 42, .deterministic = true}); }

trainer::Settings settings_on_gpl(const std::string& model, std::int64_t steps) {
  trainer::Settings settings = trainer::settings_for(model);
  settings.data = {license("GPL-3")};
  settings.steps = steps;
  return settings;
}

void check_two_runs_agree(const std::string& model) {
  const trainer::Result first = trainer::train(job_of_one(), settings_on_gpl(model, 5));
  const trainer::Result second = trainer::train(job_of_one(), settings_on_gpl(model, 5));
  CHECK(first.training_loss.value() == second.training_loss.value());
  CHECK(first.validation_loss == second.validation_loss);
  CHECK(first.weights == second.weights);

  const trainer::Result shorter = trainer::train(job_of_one(), settings_on_gpl(model, 1));
  CHECK(shorter.validation_loss > first.validation_loss);
  CHECK(shorter.weights != first.weights);
}

/// 0 if no library that is loaded has this function.
int thread_count_from(const char* function) {
  const auto getter = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, function));
  return getter != nullptr ? getter() : 0;
}

trainer::RunState tiny_state(float value) {
  return {.recipe = {{"model", "tiny"}, {"seed", "42"}},
          .vocabulary = "[PAD]\nword\n",
          .weights = {{"w", at::full({1, 2}, value)}},
          .optimizer = {{"adamw.mean.w", at::full({1, 2}, -2 * value)}}};
}

/// `tiny_state(1)` at step 5, as release 0.1 wrote format 1. Every later release must read it.
std::string tiny_checkpoint() {
  using namespace std::string_literals;
  return "\x18\x01\0\0\0\0\0\0"s
         R"({"__metadata__":{"checksum":"177ec0778a0e3ae764ad4efe2214c173",)"
         R"("distinit-train":"1","model":"tiny",)"
         R"("seed":"42","step":"5","vocabulary":"[PAD]\nword\n"},)"
         R"("adamw.mean.w":{"data_offsets":[8,16],"dtype":"F32","shape":[1,2]},)"
         R"("w":{"data_offsets":[0,8],"dtype":"F32","shape":[1,2]}}      )"
         "\0\0\x80\x3F\0\0\x80\x3F\0\0\0\xC0\0\0\0\xC0"s;
}

TEST_CASE("LibTorch gets the planned threads, seed and switches, once", "[.threads]") {
  const Context& dist =
      dist_init({.seed = 7, .deterministic = true, .intra_op_threads = 3, .inter_op_threads = 5});
  CHECK_FALSE(at::globalContext().deterministicAlgorithms());
  CHECK(torch::init(dist) == torch::device(dist));
  const at::Tensor first_draw = at::rand({8});

  CHECK(at::get_num_threads() == 3);
  CHECK(at::get_num_interop_threads() == 5);
  int on_new_thread = 0;
  std::thread([&] { on_new_thread = at::get_num_threads(); }).join();
  CHECK(on_new_thread == 3);
  CHECK(thread_count_from("omp_get_max_threads") == 3);
  if (const int count = thread_count_from("openblas_get_num_threads")) CHECK(count == 3);
  CHECK(at::globalContext().deterministicAlgorithms());
  CHECK(at::globalContext().deterministicCuDNN());
  CHECK_FALSE(at::globalContext().allowTF32CuDNN());

  at::set_num_threads(2);
  torch::init(dist_init());
  CHECK(at::get_num_threads() == 2);
  CHECK_FALSE(at::rand({8}).equal(first_draw));
  at::manual_seed(7 + dist.rank());
  CHECK(at::rand({8}).equal(first_draw));
}

TEST_CASE("an inter-op count that was already set gives a warning with both", "[.late]") {
  at::set_num_interop_threads(3);
  const Context& dist = dist_init({.seed = 7, .intra_op_threads = 2, .inter_op_threads = 5});
  std::string warnings;
  set_log_handler([&](LogLevel level, std::string_view message) {
    if (level == LogLevel::warn) warnings += message;
  });
  CHECK_NOTHROW(torch::init(dist));
  set_log_handler({});

  CHECK_THAT(warnings, contains("already 3") && contains("planned 5"));
  CHECK(at::get_num_threads() == 2);
  CHECK_FALSE(at::globalContext().deterministicAlgorithms());
}

TEST_CASE("the sum follows a module that grows") {
  torch::init(job_of_one());
  const auto model = std::make_shared<::torch::nn::Module>();
  torch::GradientSum gradients(job_of_one(), *model, 2);
  const auto layer = model->register_module("norm", ::torch::nn::BatchNorm1d(1));
  for (int step = 0; step < 2; ++step)
    gradients.compute(step, "test",
                      [&](int) { layer->forward(at::rand({3, 1})).sum().backward(); });
  CHECK(layer->bias.grad().item<float>() == 6);
}

TEST_CASE("a switch that undoes deterministic, or asks for TF32, is refused by name") {
  torch::init(job_of_one());
  torch::GradientSum gradients(job_of_one(), torch::NamedTensors(), 1);
  const auto step = [&] { gradients.compute(0, "test", [](int /*leaf*/) {}); };
  at::Context& switches = at::globalContext();
  switches.setBenchmarkCuDNN(true);
  CHECK_THROWS_WITH(step(), contains("setBenchmarkCuDNN"));
  switches.setBenchmarkCuDNN(false);
  switches.setFloat32MatmulPrecision("high");
  CHECK_THROWS_WITH(step(), contains("tf32=on"));
  switches.setFloat32MatmulPrecision("highest");
  CHECK_NOTHROW(step());
}

TEST_CASE("two runs in one process give equal losses and weights") {
  check_two_runs_agree("small");
}

TEST_CASE("so do two runs of bert-1", "[long]") { check_two_runs_agree("bert-1"); }

TEST_CASE("the loss is the mean over tokens, not a mean of the leaves' means") {
  trainer::Settings settings = settings_on_gpl("small", 1);
  settings.dropout = 0;
  settings.batch = 6;
  settings.leaves = 4;
  const double loss = trainer::train(job_of_one(), settings).training_loss.value();

  const trainer::Corpus corpus = trainer::read_corpus(settings.data, settings.shape);
  trainer::Bert model(settings.shape, 0, RandomStream(42, "weights"));
  const auto mean_loss = [&](int leaves, int leaf) {
    const Sampler sampler(
        42, {.samples = corpus.training.samples(), .batch_size = 6, .leaves = leaves});
    const trainer::Batch batch =
        trainer::make_batch(corpus, corpus.training, settings.shape, RandomStream(42, "masking"), 0,
                            sampler.samples(0, leaf));
    const trainer::Losses sums = model.forward(batch);
    return (sums.masked_words / batch.predictions() + sums.next_sentence / batch.samples())
        .item<double>();
  };
  double mean_of_means = 0;
  for (int leaf = 0; leaf < 4; ++leaf) mean_of_means += mean_loss(4, leaf) / 4;
  CHECK(std::abs(loss - mean_loss(1, 0)) < 1e-5);
  CHECK(std::abs(loss - mean_of_means) > 1e-4);
}

TEST_CASE("the model starts from a truncated normal, ignores padding and drops only in training") {
  torch::init(job_of_one());
  const trainer::Settings settings = settings_on_gpl("small", 0);
  trainer::Bert model(settings.shape, 0.1, RandomStream(42, "weights"));
  const at::Tensor words = model.named_parameters()["words.weight"];
  CHECK(words.abs().max().item<float>() <= 0.04F);
  CHECK(std::abs(words.std().item<double>() - 0.02 * 0.8796) < 2e-4);

  const auto loss_of = [&](std::vector<std::int64_t> segments) {
    const trainer::Losses sums =
        model.forward({.tokens =
                           [&] {
                             std::vector<std::int64_t> tokens{2, 4, 3, 9, 3};
                             tokens.resize(settings.shape.tokens);
                             return tokens;
                           }(),
                       .segments = std::move(segments),
                       .positions = {1},
                       .answers = {8},
                       .is_next = {1}});
    return (sums.masked_words + sums.next_sentence).item<double>();
  };
  std::vector<std::int64_t> segments(settings.shape.tokens);
  CHECK(loss_of(segments) != loss_of(segments));
  model.eval();
  const double loss = loss_of(segments);
  std::fill(segments.begin() + 5, segments.end(), 1);
  CHECK(loss_of(segments) == loss);
  segments[3] = 1;
  CHECK(loss_of(segments) != loss);
}

TEST_CASE("the optimizer is LibTorch's AdamW, or SGD, on gradients clipped to a norm of 1") {
  torch::init(job_of_one());
  const at::Tensor ours = at::rand({4, 4});
  const at::Tensor theirs = ours.clone();
  trainer::Optimizer optimizer({{"w", ours}}, trainer::UpdateRule::adamw, 0.1);
  ::torch::optim::AdamW reference({theirs}, ::torch::optim::AdamWOptions(0.1).eps(1e-6));
  for (int step = 1; step <= 6; ++step) {
    ours.mutable_grad() = at::randn({4, 4}) * (step % 2 == 0 ? 10 : 0.01);
    const auto norm = ours.grad().norm().item<double>();
    theirs.mutable_grad() = ours.grad() / std::max(norm, 1.0);
    CHECK(std::abs(optimizer.update(step) / norm - 1) < 1e-6);
    reference.step();
    CHECK(ours.allclose(theirs, 0, 1e-5));
  }
  trainer::Optimizer({{"w", ours}}, trainer::UpdateRule::sgd, 0.1).update(1);
  CHECK(ours.allclose(theirs - 0.1 * theirs.grad(), 0, 1e-5));
}

TEST_CASE("a checkpoint has the bytes of format 1") {
  const ScratchFolder folder;
  trainer::save_checkpoint(folder.path("saved"), tiny_state(1), 5);
  const std::string weights = torch::fingerprint(tiny_state(1).weights).hex();
  std::string expected = tiny_checkpoint();
  // With this entry the header is 0x148 bytes long, and needs no padding.
  expected.insert(expected.find(R"("model")"), R"("manifest.weights":")" + weights + R"(",)");
  expected.erase(expected.find("}}  ") + 2, 6);
  expected[0] = '\x48';
  CHECK(read_file(folder.path("saved")) == expected);

  const std::string path = folder.write("known", tiny_checkpoint());
  const trainer::RunState state = tiny_state(0);
  CHECK(trainer::load_checkpoint(path, state) == 5);
  CHECK(torch::fingerprint(state.tensors()) == torch::fingerprint(tiny_state(1).tensors()));
  CHECK(trainer::seed_of_checkpoint(path).value_or(0) == 42);
}

TEST_CASE("a damaged, foreign or newer checkpoint is refused") {
  const ScratchFolder folder;
  const auto load_with = [&](const std::string& part, const std::string& replacement) {
    std::string bytes = tiny_checkpoint();
    bytes.replace(bytes.rfind(part), part.size(), replacement);
    return trainer::load_checkpoint(folder.write("file", bytes), tiny_state(0));
  };
  CHECK_THROWS_WITH(load_with("\xC0", ""), contains("is truncated"));
  CHECK_THROWS_WITH(load_with("\xC0", "\xC1"), contains("checksum does not match"));
  CHECK_THROWS_WITH(load_with(R"("step":"5")", R"("step":"6")"), contains("checksum"));
  CHECK_THROWS_WITH(load_with("distinit", "somebody"), contains("not a checkpoint of distinit"));
  CHECK_THROWS_WITH(load_with(R"(train":"1")", R"(train":"2")"), contains("has format 2"));
  CHECK_THROWS_WITH(load_with(R"("42")", R"("43")"), contains("--seed 43 (not 42)"));
  CHECK_THROWS_WITH(load_with("[1,2]", "[2,1]"), contains("it is [2, 1] in the file"));
  CHECK_THROWS_WITH(load_with("F32", "F64"), contains("8 bytes where its shape needs 16"));
}

TEST_CASE("weights are taken from another program's file where name and shape fit") {
  const ScratchFolder folder;
  const torch::HostTensors stored({{"fits", at::full({2}, 1.5, at::kHalf)},
                                   {"longer", at::ones({3})},
                                   {"integers", at::ones({2}, at::kInt)}});
  std::string bytes = trainer::safetensors::encode_header({}, stored.views());
  for (const TensorView& view : stored.views()) {
    bytes.append(reinterpret_cast<const char*>(view.data.data()), view.data.size());
  }
  const std::string path = folder.write("foreign", bytes);

  trainer::RunState state = tiny_state(0);
  CHECK_THROWS_WITH(trainer::load_fitting_weights(path, state), contains("has no tensor"));
  state.weights = {
      {"fits", at::zeros({2})}, {"longer", at::zeros({2})}, {"integers", at::zeros({2})}};
  trainer::load_fitting_weights(path, state);
  CHECK(state.weights[0].tensor.equal(at::full({2}, 1.5)));
  CHECK(state.weights[1].tensor.equal(at::zeros({2})));
  CHECK(state.weights[2].tensor.equal(at::zeros({2})));
}

}  // namespace
}  // namespace distinit::test
