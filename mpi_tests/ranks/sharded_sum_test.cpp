#include <distinit/distinit.hpp>
#include <vector>

#include "support/catch.hpp"
#include "support/job.hpp"
#include "support/sharded_reference.hpp"

namespace distinit::test {
namespace {

template <Summable T>
std::vector<SumOf<T>> shard_of_total(ShardedSum<T>& sum, std::uint64_t seed, std::size_t count) {
  std::vector<SumOf<T>> shard(sum.my_shard().count, 7);
  for (int round = 0; round < sum.rounds(); ++round)
    sum.add_round(round, sharded_leaf<T>(seed, sum.my_leaf(round), count), shard);
  return shard;
}

TEMPLATE_TEST_CASE("a ShardedSum has the bits of the serial tree", "", float, double, Float16,
                   BFloat16) {
  std::uint64_t seed = 0;
  for (const int leaves : {1, 2, 3, 6, 8, 13, 37}) {
    // With 2 elements some shards are empty. The largest shards span several blocks of a merge.
    for (const std::size_t count : {0, 2, 13001}) {
      ++seed;
      CAPTURE(leaves, count, seed);
      ShardedSum<TestType> sum(job(), leaves, count);
      CHECK(is_reference_shard<TestType>(seed, leaves, sum.my_shard(),
                                         shard_of_total(sum, seed, count)));
    }
  }
}

TEST_CASE("adding those leaves one after another gives other bits") {
  constexpr int leaves = 13;
  constexpr std::size_t count = 251;
  std::vector<float> total(count);
  for (int leaf = 0; leaf < leaves; ++leaf) {
    for (std::size_t i = 0; const float value : sharded_leaf<float>(2, leaf, count)) {
      total[i] = detail::narrowed<float>(leaf == 0 ? value : total[i] + value);
      ++i;
    }
  }
  CHECK_FALSE(is_reference_shard<float>(2, leaves, {0, count}, total));
}

TEST_CASE("the rounds deal each leaf once, and the shards are those of a reduce-scatter") {
  const ShardedSum<float> sum(job(), 11, 100);
  std::vector<int> dealt;
  for (int round = -1; round <= sum.rounds(); ++round) {
    const std::optional<int> leaf = sum.my_leaf(round);
    const std::vector<int> of_round =
        allgather(job(), leaf ? std::vector{*leaf} : std::vector<int>());
    dealt.insert(dealt.end(), of_round.begin(), of_round.end());
  }
  CHECK(dealt == std::vector{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10});
  CHECK(sum.my_shard().count == reduce_scatter_sum(job(), std::vector<float>(100)).size());
}

TEST_CASE("a bad round fails on all ranks, and the sum goes on") {
  using Catch::Contains;
  constexpr std::size_t count = 40;
  const int leaves = 2 * job().size() + 1;
  const bool is_culprit = job().rank() == job().size() - 1;
  ShardedSum<float> sum(job(), leaves, count);
  std::vector<float> shard(sum.my_shard().count);
  const auto leaf_in = [&](int round) { return sharded_leaf<float>(4, sum.my_leaf(round), count); };

  sum.add_round(0, leaf_in(0), shard);
  CHECK_THROWS_WITH(sum.add_round(2, leaf_in(2), shard), Contains("add round 1 first"));
  CHECK_THROWS_WITH(sum.add_round(1, is_culprit ? std::vector<float>(3) : leaf_in(1), shard),
                    Contains("the leaf has 3 elements, but the sum was made for 40"));
  CHECK_THROWS_WITH(sum.add_round(1, leaf_in(1), std::span(shard).subspan(is_culprit ? 1 : 0)),
                    Contains("of my_shard()"));
  std::vector<float> both = leaf_in(1);
  CHECK_THROWS_WITH(sum.add_round(1, both, std::span(both).first(shard.size())),
                    Contains("the shard lies in the leaf"));
  sum.add_round(1, leaf_in(1), shard);
  if (job().size() > 1)
    CHECK_THROWS_WITH(sum.add_round(2, leaf_in(0), shard), Contains("has no leaf in round 2"));
  sum.add_round(2, leaf_in(2), shard);
  CHECK(is_reference_shard<float>(4, leaves, sum.my_shard(), shard));

  // Round 0 starts a new sum at any time.
  sum.add_round(0, leaf_in(0), shard);
  CHECK(is_reference_shard<float>(6, leaves, sum.my_shard(), shard_of_total(sum, 6, count)));
  CHECK_THROWS_WITH(ShardedSum<float>(job(), 0, count), Contains("cannot have 0 leaves"));
}

}  // namespace
}  // namespace distinit::test
