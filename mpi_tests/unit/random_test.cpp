// The known answers here pin a stored format: they must never change.

#include <Random123/philox.h>
#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <distinit/error.hpp>
#include <distinit/random.hpp>
#include <limits>
#include <random>
#include <set>
#include <vector>

#include "random/fill.hpp"
#include "support/catch.hpp"

namespace distinit::test {
namespace {

namespace draw = detail::draw;

static_assert(std::uniform_random_bit_generator<RandomStream>);
static_assert(std::is_trivially_copyable_v<RandomStream> && sizeof(RandomStream) == 24);
static_assert(std::is_trivially_copyable_v<TruncatedNormal<double>>);

RandomStream weights_stream() { return {42, "weights"}; }

template <class Distribution>
auto first_draws(const Distribution& distribution, std::size_t count,
                 RandomStream stream = weights_stream()) {
  std::vector<typename Distribution::value_type> values(count);
  stream.fill(values, distribution);
  return values;
}

template <class Visit>
void for_each_distribution(const Visit& visit) {
  visit(Uniform(-1.5F, 0.7F));
  visit(Uniform(-1.5, 0.7));
  visit(UniformInt(-5, 1000));
  visit(Normal(0.3F, 1.7F));
  visit(Normal(0.3, 1.7));
  visit(TruncatedNormal(0.3F, 1.7F));
  visit(TruncatedNormal(0.3, 1.7, -1.0, 50.0));
  visit(Bernoulli(0.3));
}

TEST_CASE("Philox gives the published vectors") {
  const auto words = [](draw::Block counter, std::uint64_t key) {
    const auto [low, high] = draw::philox(counter, key);
    return std::vector{draw::low_word(low), draw::high_word(low), draw::low_word(high),
                       draw::high_word(high)};
  };
  using Four = std::vector<std::uint32_t>;
  CHECK(words({0, 0}, 0) == Four{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(words({~0ULL, ~0ULL}, ~0ULL) == Four{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
  CHECK(words({0x85a308d3'243f6a88, 0x03707344'13198a2e}, 0x299f31d0'a4093822) ==
        Four{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("Philox equals Random123's") {
  std::mt19937 inputs(1);
  const auto word = [&] { return static_cast<std::uint32_t>(inputs()); };
  const auto pair = [](const std::uint32_t* words) {
    return words[0] | std::uint64_t{words[1]} << 32;
  };
  for (int i = 0; i < 10'000; ++i) {
    const r123::Philox4x32::ctr_type counter{{word(), word(), word(), word()}};
    const r123::Philox4x32::key_type key{{word(), word()}};
    const auto theirs = r123::Philox4x32()(counter, key);
    const auto ours = draw::philox({pair(counter.v), pair(counter.v + 2)}, pair(key.v));
    REQUIRE(ours.low == pair(theirs.v));
    REQUIRE(ours.high == pair(theirs.v + 2));
  }
}

TEST_CASE("streams give their known answers") {
  CHECK(weights_stream()() == 0x1507d9e53fae8e9a);
  CHECK(RandomStream(0, "")() == 0xb88421416615da18);
  CHECK(RandomStream(~0ULL, "encoder.layer.0.größe")() == 0x05d13bb0c2afdb5e);
  CHECK(weights_stream().for_leaf(5, 3)() == 0x2e8402577061ba2e);
  CHECK(weights_stream().for_sample(5, 3)() == 0x24367d1195e12526);
  CHECK(weights_stream().for_seed(7)() == 0x89cbd86b41418467);
  CHECK(weights_stream().for_rank(7)() == 0x69ddbd0619670fd9);

  RandomStream stream = weights_stream();
  stream.seek(~0ULL);
  CHECK(stream() == 0xbcebaf9f5e974e2d);
}

TEST_CASE("distributions give their known answers") {
  using std::vector;
  CHECK(first_draws(Uniform(), 3) == vector{0x1.ac0804p-1F, 0x1.bcdcf2p-1F, 0x1.fb516p-2F});
  CHECK(first_draws(Uniform<double>(), 2) == vector{0x1.507d9e53fae88p-4, 0x1.49741a7f9535p-2});
  CHECK(first_draws(UniformInt(0, 1000), 5) == vector<std::int64_t>{622, 942, 459, 897, 665});
  CHECK(first_draws(Normal(), 3) == vector{-0x1.b191f6p-2F, -0x1.56e018p-2F, 0x1.7791dap-7F});
  CHECK(first_draws(Normal<double>(), 2) == vector{0x1.6408023b2b447p+0, 0x1.d9f84352c1877p-2});
  CHECK(first_draws(TruncatedNormal(), 2) == vector{-0x1.46633p+0F, -0x1.c2ea1ap-2F});
  CHECK(first_draws(TruncatedNormal<double>(), 2) ==
        vector{-0x1.466330eb69722p+0, -0x1.c2ea1adc3b078p-2});
  CHECK(first_draws(Bernoulli(0.5), 8) == vector<std::uint8_t>{0, 0, 1, 0, 0, 1, 1, 1});

  vector items{0, 1, 2, 3, 4, 5, 6, 7};
  RandomStream stream = weights_stream();
  stream.shuffle(items);
  CHECK(items == vector{0, 2, 1, 5, 7, 4, 6, 3});
  CHECK(stream.position() == 8);
}

TEST_CASE("a draw depends on its position, not on how it is reached or on the instructions") {
  // The later starts lie just before a carry into the counter's second word, or before the wrap.
  const std::uint64_t start =
      GENERATE(0ULL, 1021ULL, (1ULL << 32) - 7, (1ULL << 33) - 7, (1ULL << 34) - 7, ~0ULL - 1500);
  for_each_distribution([&]<class Distribution>(const Distribution& distribution) {
    RandomStream stream = weights_stream();
    stream.seek(start);
    const auto whole = first_draws(distribution, 20'000, stream);
    CHECK(whole != first_draws(distribution, whole.size(), stream.for_seed(0)));
    CHECK(stream.peek(12'345, distribution) == whole[12'345]);

    std::vector<typename Distribution::value_type> other(whole.size());
    draw::fill_with(detail::Instructions::baseline, stream.source(), start, distribution.map,
                    std::span(other));
    CHECK((other == whole));

    std::ranges::fill(other, 0);
    auto rest = std::span(other);
    for (std::size_t piece = 0; !rest.empty(); ++piece) {
      const std::size_t count = std::min(piece, rest.size());
      stream.fill(rest.first(count), distribution);
      rest = rest.subspan(count);
    }
    CHECK((other == whole));
    CHECK(stream.position() == start + whole.size());

    stream.seek(start);
    for (auto& value : other) value = stream.draw(distribution);
    CHECK((other == whole));
  });
}

TEST_CASE("master seeds 42 and 43 have no stream in common on 24 ranks") {
  std::vector<RandomStream> streams;
  for (const std::uint64_t seed : {42, 43}) {
    const RandomStream shared(seed, "dropout");
    streams.push_back(shared);
    for (int i = 0; i < 24; ++i) {
      streams.insert(streams.end(), {shared.for_rank(i), shared.for_seed(i), shared.for_leaf(i, 24),
                                     shared.for_leaf(24, i), shared.for_sample(i, 24)});
    }
  }
  // Comparing many draws would show a stream that is a shifted copy of another, too.
  std::set<std::uint64_t> draws;
  for (RandomStream& stream : streams) {
    for (int i = 0; i < 100; ++i) draws.insert(stream());
  }
  CHECK(draws.size() == streams.size() * 100);
}

TEST_CASE("every byte of a purpose and every bit of a seed counts") {
  std::set<std::uint64_t> draws;
  for (std::size_t length = 0; length < 20; ++length) {
    std::string purpose(length, '\0');
    draws.insert(RandomStream(0, purpose)());
    for (char& byte : purpose) {
      byte = '\xff';
      draws.insert(RandomStream(0, purpose)());
    }
  }
  for (int bit = 0; bit < 64; ++bit) draws.insert(RandomStream(1ULL << bit, "")());
  CHECK(draws.size() == 20 + 190 + 64);
}

TEST_CASE("asking again starts again, and a million requests leave nothing behind") {
  RandomStream used = weights_stream();
  used.discard(99);
  CHECK(used.for_seed(1)() == weights_stream().for_seed(1)());
  CHECK(used() != weights_stream()());

  const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  const std::size_t before = heap();
  std::uint64_t mixed = 0;
  for (std::uint64_t request = 0; request < 1'000'000; ++request) {
    mixed ^= weights_stream().for_seed(request / 2)();
  }
  const std::size_t after = heap();
  CHECK(after == before);
  CHECK(mixed == 0);
}

TEST_CASE("a stream drives the standard library") {
  RandomStream stream = weights_stream();
  std::uniform_int_distribution die(1, 6);
  std::set<int> faces;
  for (int i = 0; i < 200; ++i) faces.insert(die(stream));
  CHECK(faces == std::set{1, 2, 3, 4, 5, 6});
}

TEST_CASE("the extreme bits stay within a distribution's bounds") {
  CHECK(Uniform().map(0) == 0);
  CHECK(Uniform().map(~0U) == 1 - 0x1p-24F);
  CHECK(Uniform(100.0F, 101.0F).map(~0U) < 101);
  CHECK(Uniform(100.0, 101.0).map(~0ULL) < 101);

  using Limits = std::numeric_limits<std::int64_t>;
  const UniformInt widest(Limits::min(), Limits::max());
  CHECK(widest.map({0, 0}) == Limits::min());
  CHECK(widest.map({~0ULL, ~0ULL}) == Limits::max() - 1);
  CHECK(UniformInt(0, 3).map({0x5555555555555555, 0x5555555555555555}) == 0);
  CHECK(UniformInt(0, 3).map({0x5555555555555556, 0x5555555555555555}) == 1);

  CHECK(Bernoulli(0).map(0) == 0);
  CHECK(Bernoulli(1).map(~0U) == 1);
  CHECK(Normal(5.0F, 0.0F).map(0) == 5);
  CHECK(std::abs(Normal().map(0) - 6.338) < 0.001);
  CHECK(std::abs(Normal<double>().map(1ULL << 63) + 9.155) < 0.001);

  const double infinity = std::numeric_limits<double>::infinity();
  for (const std::uint64_t bits : {0ULL, ~0ULL}) {
    CHECK(std::abs(TruncatedNormal(0.0F, 0.02F).map(bits)) <= 0.04F);
    CHECK(TruncatedNormal(0.0, 1.0, 0.25, 0.25).map(bits) == 0.25);
    CHECK(std::abs(TruncatedNormal(0.0, 1.0, -infinity, infinity).map(bits)) < 9.2);
    CHECK(std::abs(TruncatedNormal(0.0F, 0.02F, -2.0F, 2.0F).map(bits)) < 0.2);
    CHECK(std::abs(TruncatedNormal(0.0, 1.0, 30.0, infinity).map(bits) - 31) <= 1);
  }
}

TEST_CASE("a bad parameter is refused with its value") {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const float most = std::numeric_limits<float>::max();
  CHECK_THROWS_WITH(Uniform(2.0, 1.0), contains("Uniform(2, 1): give a low bound below"));
  CHECK_THROWS_AS(Uniform(1.0, 1.0), Error);
  CHECK_THROWS_AS(Uniform(nan, 1.0F), Error);
  CHECK_THROWS_AS(Uniform(-most, most), Error);
  CHECK_THROWS_WITH(UniformInt(3, 3), contains("UniformInt(3, 3)"));
  CHECK_THROWS_WITH(Normal(0.0, -0.5), contains("Normal(0, -0.5)"));
  CHECK_THROWS_AS(Normal(nan, 1.0F), Error);
  CHECK_THROWS_WITH(TruncatedNormal(0.0, 0.0), contains("above 0"));
  CHECK_THROWS_WITH(TruncatedNormal(0.0, 1.0, 2.0, -2.0), contains("low bound"));
  CHECK_THROWS_AS(TruncatedNormal(0.0F, 1.0F, nan, 1.0F), Error);
  CHECK_THROWS_WITH(TruncatedNormal(0.0, 0.02, 1.0, 2.0), contains("within 30 deviations"));
  CHECK_THROWS_WITH(Bernoulli(1.5), contains("Bernoulli(1.5): give a probability"));
  CHECK_THROWS_AS(Bernoulli(-0.1), Error);
  CHECK_THROWS_AS(Bernoulli(nan), Error);
}

}  // namespace
}  // namespace distinit::test
