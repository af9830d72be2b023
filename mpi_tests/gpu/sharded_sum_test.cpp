#include "gpu/gpu_job.hpp"
#include "support/catch.hpp"
#include "support/sharded_reference.hpp"

namespace distinit::test {
namespace {

template <Summable T>
std::vector<SumOf<T>> shard_on_gpu(cuda::ShardedSum<T>& sum, std::uint64_t seed,
                                   std::size_t count) {
  const Stream stream;
  // One buffer serves every leaf, and is written in the order of the stream.
  DeviceArray leaf(job(), std::vector<T>(count), stream);
  DeviceArray shard(job(), std::vector<SumOf<T>>(sum.my_shard().count, 7), stream);
  for (int round = 0; round < sum.rounds(); ++round) {
    const std::vector<T> values = sharded_leaf<T>(seed, sum.my_leaf(round), count);
    if (!values.empty()) leaf.write(values, stream);
    sum.add_round(round, leaf.span().first(values.size()), shard.span(), stream);
  }
  const Stream other;  // The total must be there for any stream.
  return shard.read(other);
}

TEMPLATE_TEST_CASE("a device ShardedSum has the bits of the serial tree", "[sharded]", float,
                   double, Float16, BFloat16) {
  std::uint64_t seed = 0;
  for (const auto& [leaves, count] : {std::pair{1, 515}, {5, 2}, {8, 1024}, {11, 515}}) {
    ++seed;
    CAPTURE(leaves, count, seed);
    cuda::ShardedSum<TestType> sum(job(), leaves, count);
    const auto shard = shard_on_gpu(sum, seed, count);
    CHECK(is_reference_shard<TestType>(seed, leaves, sum.my_shard(), shard));
    if (count > 2)
      CHECK_FALSE(is_reference_shard<TestType>(seed + 2, leaves, sum.my_shard(), shard));
  }
}

TEST_CASE("a device ShardedSum refuses host memory on all ranks", "[sharded]") {
  cuda::ShardedSum<float> sum(job(), 1, 64);
  std::vector<float> on_host(sum.my_shard().count);
  CHECK_THROWS_WITH(sum.add_round(0, {}, on_host, nullptr), Catch::Contains("the shard"));
}

}  // namespace
}  // namespace distinit::test
