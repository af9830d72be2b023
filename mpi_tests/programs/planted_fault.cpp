// A tiny audited trainer with one fault to find: planted_fault [FAULT].

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <distinit/distinit.hpp>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int steps = 20;
constexpr int leaf_count = 8;
constexpr int samples_per_leaf = 6;
constexpr int width = 64;

using Floats = std::vector<float>;

Floats drawn(std::uint64_t seed, std::size_t count) {
  std::mt19937_64 generator(seed);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(generator() % 2001) / 1000 - 1;
  return values;
}

class Trainer {
 public:
  Trainer(const distinit::Context& dist, std::string fault)
      : dist_(dist), fault_(std::move(fault)) {}

  void take_step(int step) {
    Floats total(width);
    for (const int leaf : sum_.my_leaves()) {
      const Floats gradient = gradient_of(step, leaf);
      if (fault_ == "plain") {
        std::ranges::transform(total, gradient, total.begin(), std::plus());
      } else {
        sum_.add(leaf, gradient);
      }
    }
    if (fault_ == "plain") {
      MPI_Allreduce(MPI_IN_PLACE, total.data(), width, MPI_FLOAT, MPI_SUM, dist_.comm());
    } else {
      sum_.finish(total);
    }
    audit_.replicated(step, "gradient", total);

    for (int i = 0; i < width; ++i) weights_[i] -= total[i] / (leaf_count * samples_per_leaf);
    const bool flips = fault_ == "flip" && step == 7 && dist_.rank() == 1;
    const bool drifts = fault_ == "late" && step == 15 && dist_.size() > 1;
    if (flips || drifts) weights_[17] = std::nextafter(weights_[17], 100.0F);
    if (fault_ == "nan" && step == 9) weights_[5] = std::nanf("");
    audit_.replicated(step, "weights", weights_);
  }

 private:
  [[nodiscard]] std::vector<int> samples_of(int step, int leaf) const {
    std::vector<int> order(std::size_t{leaf_count} * samples_per_leaf);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(
        order, std::mt19937_64((fault_ == "shuffle" ? dist_.seed() : dist_.master_seed()) + step));
    const auto first = order.begin() + std::ptrdiff_t{leaf} * samples_per_leaf;
    return {first, first + samples_per_leaf};
  }

  /// Cut by thread or by the CPU, as a maths library does it.
  [[nodiscard]] float prediction_for(const Floats& features) const {
    Floats partial(fault_ == "threads" ? dist_.intra_op_threads() : 1);
#ifdef __x86_64__
    if (fault_ == "cpu" && __builtin_cpu_is("intel")) partial.resize(2);
#endif
    for (std::size_t i = 0; i < width; ++i)
      partial[i % partial.size()] += features[i] * weights_[i];
    return std::accumulate(partial.begin(), partial.end(), 0.0F);
  }

  Floats gradient_of(int step, int leaf) {
    const std::vector<int> samples = samples_of(step, leaf);
    audit_.record(step, "inputs", leaf, samples);

    const std::uint64_t now = std::chrono::steady_clock::now().time_since_epoch().count();
    const std::uint64_t place =
        dist_.master_seed() + static_cast<std::uint64_t>(step * leaf_count + leaf);
    const Floats noise = drawn(fault_ == "clock" && step >= 3 ? now : place, samples_per_leaf);
    Floats errors(samples_per_leaf);
    Floats gradient(width);
    for (int i = 0; i < samples_per_leaf; ++i) {
      const Floats features = drawn(samples[i], width);
      errors[i] = prediction_for(features) - noise[i];
      for (int j = 0; j < width; ++j) gradient[j] += errors[i] * features[j] / 4;
    }
    audit_.record(step, "loss", leaf, errors);
    return gradient;
  }

  const distinit::Context& dist_;
  std::string fault_;
  distinit::Audit audit_{dist_};
  distinit::TreeSum<float> sum_{dist_, leaf_count, width};
  Floats weights_ = drawn(dist_.master_seed(), width);
};

}  // namespace

int main(int argc, char** argv) try {
  const std::string fault = argc > 1 ? argv[1] : "";
  const auto& dist = distinit::dist_init({.deterministic = true});
  if (fault == "silent") return 0;

  Trainer trainer(dist, fault);
  for (int step = 0; step < steps; ++step) {
    if (step == 12 && dist.size() > 1) {
      if (fault == "early") return 0;
      if (fault == "killed" && dist.rank() == 0) std::raise(SIGKILL);
      if (fault == "exits") return 3;
      if (fault == "throws") throw std::runtime_error("the loss is NaN");
      if (fault == "hang") pause();
    }
    trainer.take_step(step);
  }
  // With no `replicated` after it, and from a second Audit.
  const auto last_leaves = distinit::leaves_of(dist, leaf_count);
  for (const int leaf : last_leaves)
    distinit::Audit(dist).record(steps, "score", leaf, std::vector{leaf});
  return 0;
} catch (const std::exception& error) {
  return distinit::report_failure(error);
}
