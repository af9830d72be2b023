#include <algorithm>
#include <distinit/distinit.hpp>
#include <numeric>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/job.hpp"

namespace distinit::test {
namespace {

std::vector<int> from_each_rank(int value, MPI_Comm comm) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  std::vector<int> values(size);
  MPI_Allgather(&value, 1, MPI_INT, values.data(), 1, MPI_INT, comm);
  return values;
}

bool is_last_rank() { return job().rank() == job().size() - 1; }

std::string last_rank_name() { return "rank " + std::to_string(job().size() - 1) + " ("; }

TEST_CASE("the communicators agree with the ranks and sizes") {
  const Context& dist = job();
  const std::vector<int> nodes = from_each_rank(dist.node_rank(), dist.comm());
  const std::vector<int> local_ranks = from_each_rank(dist.local_rank(), dist.comm());
  std::vector<int> on_my_host;
  std::vector<int> with_my_local_rank;
  for (int rank = 0; rank < dist.size(); ++rank) {
    if (nodes[rank] == dist.node_rank()) on_my_host.push_back(rank);
    if (local_ranks[rank] == dist.local_rank()) with_my_local_rank.push_back(rank);
  }
  CHECK(from_each_rank(dist.rank(), dist.local_comm()) == on_my_host);
  CHECK(from_each_rank(dist.rank(), dist.cross_comm()) == with_my_local_rank);
  CHECK(dist.local_size() == std::ssize(on_my_host));
  CHECK(on_my_host.at(dist.local_rank()) == dist.rank());
  CHECK(dist.cross_size() == std::ssize(with_my_local_rank));
  CHECK(with_my_local_rank.at(dist.cross_rank()) == dist.rank());
  CHECK(dist.node_count() == std::ranges::max(nodes) + 1);
  CHECK(dist.master_seed() == 42);
  CHECK(dist.seed() == 42U + dist.rank());
}

TEST_CASE("a barrier holds ranks until the last has come") {
  const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
  if (is_last_rank()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  auto last_came = now();
  barrier(job());
  const auto left = now();
  broadcast(job(), std::span(&last_came, 1), job().size() - 1);
  CHECK(left >= last_came);
}

TEST_CASE("broadcast copies the root's values") {
  const int root = job().size() / 2;
  std::vector<double> values(100000, job().rank());
  broadcast(job(), std::span(values), root);
  CHECK(std::ranges::count(values, root) == 100000);

  // Several pieces, the last of them short.
  std::vector<int> expected(1200001);
  std::iota(expected.begin(), expected.end(), 0);
  std::vector<int> numbers = job().rank() == root ? expected : std::vector<int>(expected.size());
  broadcast(job(), std::span(numbers), root);
  CHECK(fingerprint(numbers) == fingerprint(expected));

  std::string text(job().rank() + 1, 'x');
  broadcast(job(), text, root);
  CHECK(text == std::string(root + 1, 'x'));
  CHECK_THROWS_WITH(broadcast(job(), text, job().size()), contains("the root cannot be"));
}

TEST_CASE("work on rank 0 runs only there, and its failure reaches every rank") {
  int runs = 0;
  on_rank_zero(job(), [&] { ++runs; });
  CHECK(runs == (job().rank() == 0 ? 1 : 0));
  CHECK_THROWS_WITH(on_rank_zero(job(), [] { throw std::runtime_error("disk full"); }),
                    contains("rank 0 (") && contains("disk full"));
  const auto fail_on_last = [] {
    if (is_last_rank()) throw Error(ErrorKind::input, "no such file");
  };
  CHECK_THROWS_WITH(on_every_rank(job(), fail_on_last),
                    contains(last_rank_name()) && contains("no such file"));
}

TEST_CASE("calls that differ throw on every rank, and change nothing") {
  if (job().size() == 1) return;
  const std::size_t count = GENERATE(4, 50000);
  std::vector<float> values(count, 1);
  std::vector<double> doubles(count, 1);
  const std::size_t own_count = count - (is_last_rank() ? 1 : 0);
  const std::string floats = std::to_string(count) + " float32";

  CHECK_THROWS_WITH(allreduce_sum(job(), std::span(values).first(own_count)),
                    contains(last_rank_name()) && contains(floats) &&
                        contains(std::to_string(count - 1) + " float32"));
  CHECK_THROWS_WITH(
      is_last_rank() ? allreduce_sum(job(), doubles, "x") : allreduce_sum(job(), values, "x"),
      contains(floats) && contains("float64"));
  CHECK_THROWS_WITH(is_last_rank() ? barrier(job()) : allreduce_sum(job(), values),
                    contains("barrier") && contains("allreduce_sum"));
  CHECK_THROWS_WITH(allreduce_sum(job(), values, is_last_rank() ? "loss" : "norm"),
                    contains("'loss'") && contains("'norm'"));
  CHECK_THROWS_WITH(broadcast(job(), std::span(values), is_last_rank() ? 1 : 0),
                    contains("from rank 1") && contains("from rank 0"));
  CHECK(std::ranges::count(values, 1.0F) == std::ssize(values));

  if (is_last_rank()) {  // NOLINT(bugprone-branch-clone): the lines differ, which is the point.
    allreduce_sum(job(), values, "from two branches");
  } else {
    allreduce_sum(job(), values, "from two branches");
  }
  CHECK(values.back() == static_cast<float>(job().size()));
}

}  // namespace
}  // namespace distinit::test
