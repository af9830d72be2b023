#include <algorithm>
#include <distinit/distinit.hpp>
#include <set>
#include <vector>

#include "support/catch.hpp"
#include "support/job.hpp"

namespace distinit::test {
namespace {

/// How many different first draws the ranks have.
std::size_t distinct_over_ranks(RandomStream stream) {
  const std::uint64_t mine = stream();
  std::vector<std::uint64_t> all(job().size());
  MPI_Allgather(&mine, 1, MPI_UINT64_T, all.data(), 1, MPI_UINT64_T, job().comm());
  return std::set(all.begin(), all.end()).size();
}

TEST_CASE("ranks share the stream of their weights, but not of their masks") {
  CHECK(RandomStream(job(), "weights")() == RandomStream(42, "weights")());
  CHECK(distinct_over_ranks(RandomStream(job(), "weights")) == 1);
  CHECK(distinct_over_ranks(RandomStream(job(), "dropout").for_rank(job().rank())) ==
        static_cast<std::size_t>(job().size()));
}

TEST_CASE("25,000 samples in batches of 320 are each counted once, with no padding") {
  const int leaves = GENERATE(4, 64);
  const Sampler sampler(job(), {.samples = 25'000, .batch_size = 320, .leaves = leaves});
  CHECK(sampler.steps_per_epoch() == 79);
  CHECK(sampler.batch_size(78) == 40);

  std::vector<int> visits(25'000);
  for (std::int64_t step = 0; sampler.epoch_of(step) == 0; ++step) {
    std::vector<float> ones;
    for (const int leaf : leaves_of(job(), leaves)) {
      for (const std::int64_t sample : sampler.samples(step, leaf)) {
        ++visits.at(sample);
        ones.push_back(1);
      }
    }
    CHECK(exact_sum(job(), ones) == static_cast<double>(sampler.batch_size(step)));
  }
  MPI_Allreduce(MPI_IN_PLACE, visits.data(), 25'000, MPI_INT, MPI_SUM, job().comm());
  CHECK(std::ranges::count(visits, 1) == 25'000);
}

}  // namespace
}  // namespace distinit::test
