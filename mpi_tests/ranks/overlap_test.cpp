// The sum behind both GradientSums, with threads in place of autograd.

#include <array>
#include <distinit/distinit.hpp>
#include <memory>
#include <numeric>
#include <random>
#include <thread>

#include "gradients/gradient_reducer.hpp"
#include "reduce/summable.hpp"
#include "support/catch.hpp"
#include "support/job.hpp"
#include "support/reducer_steps.hpp"
#include "support/serial_reference.hpp"

namespace distinit::test {
namespace {

using detail::GradientForm;
using detail::GradientReducer;
using Forms = std::vector<GradientForm>;

Forms random_forms(std::uint64_t seed) {
  constexpr std::array types{DType::float32, DType::float32, DType::bfloat16, DType::float16,
                             DType::float64};
  std::mt19937_64 random(seed);
  Forms forms(1 + random() % 12);
  for (GradientForm& form : forms)
    form = {types.at(random() % types.size()), random() % (random() % 3 == 0 ? 400'000 : 40)};
  return forms;
}

bool is_unused(std::uint64_t seed, int leaf) { return detail::mixed(seed * 64 + leaf) % 7 == 0; }

Bytes gradient_of(const GradientForm& form, std::uint64_t seed, int leaf) {
  return detail::with_summable(form.dtype, [&]<class T>(T /*type*/) {
    return made_up_values<T>(seed, leaf, is_unused(seed, leaf) ? 0 : form.elements);
  });
}

Bytes total_of(const GradientForm& form, std::uint64_t seed, int leaves) {
  return detail::with_summable(form.dtype, [&]<class T>(T /*type*/) {
    return periodic<T>(0, form.elements, [&](std::size_t i) {
      return detail::narrowed<T>(reference_tree(Op::sum, 0, leaves, [&](int leaf) {
        return is_unused(seed, leaf) ? 0 : detail::widened(made_up_value<T>(seed, leaf, i));
      }));
    });
  });
}

/// A program whose ranks and gradients are late at random, and some of whose gradients change after
/// they have arrived.
class Program {
 public:
  Program(Forms forms, int leaves, bool overlap)
      : forms_(std::move(forms)),
        leaves_(leaves),
        reducer_(std::make_unique<GradientReducer>(job(), leaves, overlap, "program")) {}

  [[nodiscard]] GradientReducer& reducer() { return *reducer_; }
  void set_forms(Forms forms) { forms_ = std::move(forms); }

  void run_leaves(int step, int most = 1000) {
    delay(random_);
    reducer_->prepare(forms_, {});
    begin_together(*reducer_, nullptr);
    for (const int leaf : leaves_of(job(), leaves_) | std::views::take(most)) {
      gradients_.clear();
      std::vector<const void*> values(forms_.size());
      for (std::size_t i = 0; i < forms_.size(); ++i)
        values[i] = gradients_.emplace_back(gradient_of(forms_[i], seed(step, i), leaf)).data();
      if (reducer_->begin_leaf(leaf)) offer_from_two_threads();
      reducer_->end_leaf(leaf, values, nullptr);
    }
  }

  std::vector<std::shared_ptr<void>> take_step(int step) {
    run_leaves(step);
    return finish_together(*reducer_, nullptr);
  }

  [[nodiscard]] bool are_totals_of(int step,
                                   const std::vector<std::shared_ptr<void>>& totals) const {
    bool are_right = totals.size() == forms_.size();
    for (std::size_t i = 0; are_right && i < forms_.size(); ++i) {
      const Bytes expected = total_of(forms_[i], seed(step, i), leaves_);
      are_right =
          fingerprint(expected) ==
          fingerprint(std::span(static_cast<const std::byte*>(totals[i].get()), expected.size()));
    }
    return are_right;
  }

 private:
  static std::uint64_t seed(int step, std::size_t index) { return index + 100ULL * step; }

  static void delay(std::mt19937_64& random) {
    if (random() % 3 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
  }

  void offer_from_two_threads() {
    std::vector<std::size_t> order(forms_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    const std::size_t half = order.size() / 2;
    const std::jthread other([&, own = random_()] { offer(std::span(order).first(half), own); });
    offer(std::span(order).subspan(half), random_());
  }

  void offer(std::span<const std::size_t> indices, std::uint64_t own_seed) {
    std::mt19937_64 random(own_seed);
    for (const std::size_t i : indices) {
      delay(random);
      const Bytes unfinished(forms_[i].elements * size_of(forms_[i].dtype), std::byte{0x3C});
      if (random() % 8 == 0) reducer_->offer(i, unfinished.data(), nullptr);
      if (random() % 8 != 0 && !gradients_[i].empty())
        reducer_->offer(i, gradients_[i].data(), nullptr);
    }
  }

  Forms forms_;
  int leaves_;
  std::unique_ptr<GradientReducer> reducer_;
  std::vector<Bytes> gradients_;
  std::mt19937_64 random_{static_cast<std::uint64_t>(job().rank())};
};

const Forms some_forms{{DType::float32, 300'000}, {DType::bfloat16, 33}, {DType::float32, 5}};

TEST_CASE("gradients that come late, out of order or too early give the serial tree's bits") {
  const bool overlap = GENERATE(false, true);
  const int leaves = GENERATE(1, 2, 3, 4, 7, 12);
  CAPTURE(overlap, leaves);
  Program program(random_forms(leaves), leaves, overlap);
  for (int step = 0; step < 5; ++step) {
    if (step == 3) program.set_forms(random_forms(leaves + 100));
    CHECK(program.are_totals_of(step, program.take_step(step)));
  }
  program.set_forms(some_forms);
  CHECK_FALSE(program.are_totals_of(0, program.take_step(1)));
}

TEST_CASE("the totals' memory is used again, unless the program still holds it") {
  Program program({{DType::float32, 1000}}, 3, /*overlap=*/true);
  const void* const first = program.take_step(0).front().get();
  const auto kept = program.take_step(1);
  CHECK(kept.front().get() == first);
  const auto next = program.take_step(2);
  CHECK(program.are_totals_of(3, program.take_step(3)));
  CHECK(program.are_totals_of(1, kept));
  CHECK(program.are_totals_of(2, next));
}

TEST_CASE("a step that all ranks leave, each at another leaf, does not affect the next") {
  for (const bool is_dropped : {false, true}) {
    Program program(some_forms, 2 * job().size(), /*overlap=*/true);
    program.run_leaves(0, job().rank() % 3);
    if (is_dropped) continue;
    program.reducer().abandon();
    CHECK(program.are_totals_of(1, program.take_step(1)));
  }
  barrier(job());
}

TEST_CASE("a rank that fails before its step begins fails it on all, and the next is right") {
  Program program(some_forms, 4, /*overlap=*/true);
  CHECK(program.are_totals_of(0, program.take_step(0)));
  const auto step = [&] {
    if (job().rank() == 0) on_every_rank(job(), [] { throw std::runtime_error("no batch"); }, "");
    program.take_step(1);
  };
  CHECK_THROWS_WITH(step(), contains("no batch"));
  CHECK(program.are_totals_of(2, program.take_step(2)));
}

TEST_CASE("ranks with other gradients or leaves get an error, and the next step is right") {
  if (job().size() == 1) return;
  Program program(some_forms, 4, /*overlap=*/true);
  CHECK(program.are_totals_of(0, program.take_step(0)));
  if (job().rank() == 1) program.set_forms({{DType::float32, 7}});
  CHECK_THROWS_WITH(program.take_step(1), contains("4 leaves of 1 gradient"));
  program.set_forms(some_forms);
  CHECK(program.are_totals_of(2, program.take_step(2)));

  Program other(some_forms, job().rank() == 1 ? 5 : 4, /*overlap=*/true);
  CHECK_THROWS_WITH(other.take_step(0), contains("5 leaves of 3 gradients"));
}

}  // namespace
}  // namespace distinit::test
