#include <malloc.h>

#include <algorithm>
#include <distinit/error.hpp>
#include <distinit/sampler.hpp>
#include <limits>
#include <numeric>

#include "support/property.hpp"

namespace distinit::test {
namespace {

using SampleList = std::vector<std::int64_t>;

SampleList samples_of_epoch(const Sampler& sampler, std::int64_t epoch, int leaves) {
  SampleList order;
  for (std::int64_t i = 0; i < sampler.steps_per_epoch(); ++i) {
    for (int leaf = 0; leaf < leaves; ++leaf) {
      const SampleList part = sampler.samples(epoch * sampler.steps_per_epoch() + i, leaf);
      order.insert(order.end(), part.begin(), part.end());
    }
  }
  return order;
}

SampleList all_samples(std::int64_t count) {
  SampleList all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// These pin a stored format: they must never change.
TEST_CASE("the sampler gives its known answers") {
  const Sampler small(42, {.samples = 10, .batch_size = 7, .leaves = 2});
  CHECK(small.samples(0, 0) == SampleList{3, 8, 6, 4});
  CHECK(small.samples(0, 1) == SampleList{9, 2, 0});
  CHECK(small.samples(1, 0) == SampleList{7, 1});
  CHECK(small.samples(1, 1) == SampleList{5});
  CHECK(samples_of_epoch(small, 1, 2) == SampleList{9, 1, 3, 7, 0, 4, 2, 8, 6, 5});
  CHECK(Sampler(42, {.samples = 25'000, .batch_size = 3}).samples(0, 0) ==
        SampleList{3238, 19946, 23301});

  const Sampler huge(42, {.samples = 10'000'000'000, .batch_size = 1});
  CHECK(huge.sample_at(2, 0) == 2'527'985'486);
  CHECK(huge.sample_at(2, 9'999'999'999) == 5'675'352'276);
}

TEST_CASE("an epoch has every sample once, in one order however it is cut") {
  check_property([] {
    const auto seed = pick<std::uint64_t>(0, ~0ULL);
    const std::int64_t epoch = pick(0, 1'000'000);
    const SamplerOptions options{.samples = pick(1, 1 << pick(1, 13)),
                                 .batch_size = pick(1, 1 << pick(1, 10)),
                                 .leaves = pick(1, 12)};
    const Sampler sampler(seed, options);
    SampleList order = samples_of_epoch(sampler, epoch, options.leaves);
    const Sampler uncut(seed, {.samples = options.samples, .batch_size = options.samples});
    RC_ASSERT(order == uncut.samples(epoch, 0));
    const auto position = pick<std::int64_t>(0, options.samples);
    RC_ASSERT(order[position] == sampler.sample_at(epoch, position));
    std::ranges::sort(order);
    RC_ASSERT(order == all_samples(options.samples));

    const std::int64_t step = epoch * sampler.steps_per_epoch() + position / options.batch_size;
    RC_ASSERT(sampler.epoch_of(step) == epoch);
    SampleList sizes(options.leaves);
    for (int leaf = 0; leaf < options.leaves; ++leaf) {
      sizes[leaf] = std::ssize(sampler.samples(step, leaf));
    }
    RC_ASSERT(std::reduce(sizes.begin(), sizes.end()) == sampler.batch_size(step));
    RC_ASSERT(std::ranges::max(sizes) - std::ranges::min(sizes) <= 1);
  });
}

TEST_CASE("the order follows the seed, the epoch and the purpose, unless shuffling is off") {
  const auto order = [](std::uint64_t seed, int epoch, std::string_view purpose, bool shuffle) {
    return Sampler(seed, {.samples = 50, .batch_size = 50, .shuffle = shuffle, .purpose = purpose})
        .samples(epoch, 0);
  };
  CHECK(order(42, 0, "train", true) == order(42, 0, "train", true));
  CHECK(order(42, 0, "train", true) != order(43, 0, "train", true));
  CHECK(order(42, 1, "train", true) != order(43, 0, "train", true));
  CHECK(order(42, 0, "train", true) != order(42, 1, "train", true));
  CHECK(order(42, 0, "train", true) != order(42, 0, "other", true));
  CHECK(order(42, 3, "train", false) == all_samples(50));
}

TEST_CASE("10^10 samples need no memory, and any step can come first") {
  const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  const std::size_t before = heap();
  const Sampler sampler(42, {.samples = 10'000'000'000, .batch_size = 4096, .leaves = 8});
  const std::int64_t last = sampler.sample_at(7, 9'999'999'999);
  const std::size_t after = heap();
  CHECK(after == before);

  CHECK(sampler.steps_per_epoch() == 2'441'407);
  const std::int64_t step = 8 * sampler.steps_per_epoch() - 1;
  CHECK(sampler.batch_size(step) == 1024);
  CHECK(sampler.samples(step, 7).back() == last);

  // Among so many independent draws, about 12 would repeat.
  SampleList some = Sampler(42, {.samples = 10'000'000'000, .batch_size = 500'000}).samples(9, 0);
  std::ranges::sort(some);
  CHECK((std::ranges::adjacent_find(some) == some.end()));
  CHECK(some.back() / 1'000'000 == 9'999);
}

TEST_CASE("the sampler's largest sizes do not overflow") {
  const std::int64_t most = std::numeric_limits<std::int64_t>::max();
  const Sampler sampler(42, {.samples = most, .batch_size = 2});
  CHECK(sampler.steps_per_epoch() == most / 2 + 1);
  CHECK(sampler.epoch_of(most) == 1);
  CHECK(sampler.samples(most, 0) == SampleList{sampler.sample_at(1, most - 1)});
  CHECK(Sampler(42, {.samples = 3, .batch_size = most}).batch_size(most) == 3);
}

TEST_CASE("the sampler refuses what is out of range") {
  CHECK_THROWS_WITH(Sampler(1, {.batch_size = 1}), contains("samples is 0; give 1 or more"));
  CHECK_THROWS_WITH(Sampler(1, {.samples = 1, .batch_size = -4}), contains("batch_size is -4"));
  CHECK_THROWS_WITH(Sampler(1, {.samples = 1, .batch_size = 1, .leaves = 0}),
                    contains("leaves is 0"));
  const Sampler sampler(1, {.samples = 10, .batch_size = 4, .leaves = 2});
  CHECK_THROWS_WITH(sampler.samples(0, 2), contains("no leaf 2; give 0 to 1"));
  CHECK_THROWS_AS(sampler.samples(0, -1), Error);
  CHECK_THROWS_WITH(sampler.samples(-1, 0), contains("no step -1"));
  CHECK_THROWS_AS(sampler.epoch_of(-1), Error);
  CHECK_THROWS_WITH(sampler.sample_at(0, 10), contains("no position 10"));
  CHECK_THROWS_WITH(sampler.sample_at(-1, 0), contains("no epoch -1"));
}

}  // namespace
}  // namespace distinit::test
