// Benchmarks of `allreduce_sum` and `TreeSum`, compared with MPI_Allreduce.

#include <fmt/format.h>

#include <algorithm>
#include <distinit/distinit.hpp>

#include "bench/race.hpp"
#include "support/fail.hpp"
#include "support/vectorize.hpp"

namespace distinit::bench {
namespace {

constexpr std::size_t floats_per_mib = (std::size_t{1} << 20U) / sizeof(float);

/// Small whole numbers, which add exactly in any order, so that both sides can be checked.
float value_at(int leaf, std::size_t element) { return static_cast<float>(element % 61 + leaf); }

void fill_leaf(std::span<float> values, int leaf) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = value_at(leaf, i);
}

void check_total(std::span<const float> total, int leaves, std::string_view work) {
  const float leaf_part = static_cast<float>(leaves * (leaves - 1)) / 2;
  bool is_right = true;
  for (std::size_t i = 0; i < total.size(); ++i)
    is_right &= total[i] == value_at(0, i) * static_cast<float>(leaves) + leaf_part;
  require(is_right, work);
}

void mpi_allreduce(std::span<float> values) {
  MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                dist_init().comm());
}

/// The peer gets the same vector instructions as our own loops.
DISTINIT_VECTOR_CLONES void add_to(std::span<float> total, std::span<const float> values) {
  for (std::size_t i = 0; i < total.size(); ++i) total[i] += values[i];
}

Row allreduce_row(int rounds, std::string_view size, std::size_t count, int repeats) {
  const Context& dist = dist_init();
  std::vector<float> values(count);
  const auto contender = [&](auto sum) {
    return [&, sum] {
      fill_leaf(values, dist.rank());
      const double once = job_seconds(sum);
      check_total(values, dist.size(), "a sum");
      if (repeats == 1) return once;
      // The repeats sum zeros, since repeated sums of other values would overflow.
      std::ranges::fill(values, 0.0F);
      return job_seconds(sum, repeats);
    };
  };
  return race(fmt::format("allreduce_sum of {}", size), "MPI_Allreduce", rounds,
              contender([&] { allreduce_sum(dist, values); }),
              contender([&] { mpi_allreduce(values); }));
}

/// Sums as many bytes as the small transformer's gradients have.
Row link_row(int rounds, double gigabits) {
  const Context& dist = dist_init();
  std::vector<float> values(7'000'000);
  const double ring_bytes = 2.0 * sizeof(float) * static_cast<double>(values.size()) *
                            (dist.node_count() - 1) / dist.node_count();
  const auto sum = [&] {
    fill_leaf(values, dist.rank());
    const double seconds = job_seconds([&] { allreduce_sum(dist, values); });
    check_total(values, dist.size(), "a sum");
    return seconds;
  };
  return race("allreduce_sum of 28 MB", fmt::format("a ring's bytes at {} Gbit/s", gigabits),
              rounds, sum, [&] { return 8 * ring_bytes / (gigabits * 1e9); });
}

Row tree_row(int rounds, int leaves) {
  const Context& dist = dist_init();
  std::vector<float> total(16 * floats_per_mib);
  TreeSum<float> tree(dist, leaves, total.size());
  std::vector<std::vector<float>> own_leaves;
  for (const int leaf : tree.my_leaves()) fill_leaf(own_leaves.emplace_back(total.size()), leaf);

  const auto through_tree = [&] {
    for (std::size_t i = 0; const int leaf : tree.my_leaves()) tree.add(leaf, own_leaves[i++]);
    tree.finish(total);
  };
  const auto plainly = [&] {
    if (own_leaves.empty()) std::ranges::fill(total, 0.0F);
    if (!own_leaves.empty()) std::ranges::copy(own_leaves.front(), total.begin());
    for (std::size_t i = 1; i < own_leaves.size(); ++i) add_to(total, own_leaves[i]);
    mpi_allreduce(total);
  };
  const auto contender = [&](auto sum) {
    return [&, sum] {
      total.front() = total.back() = -1;
      const double seconds = job_seconds(sum);
      check_total(total, leaves, "a sum of leaves");
      return seconds;
    };
  };
  return race(fmt::format("TreeSum of {} leaves of 16 MiB", leaves),
              "adding locally, then MPI_Allreduce", rounds, contender(through_tree),
              contender(plainly));
}

}  // namespace

std::vector<Row> allreduce_rows(int rounds) {
  return {allreduce_row(rounds, "4 KiB", /*count=*/1024, /*repeats=*/300),
          allreduce_row(rounds, "1 MiB", floats_per_mib, /*repeats=*/20),
          allreduce_row(rounds, "64 MiB", 64 * floats_per_mib, /*repeats=*/1)};
}

std::vector<Row> link_rows(int rounds, double gigabits) {
  if (dist_init().node_count() == 1)
    detail::fail_input("the benchmark 'link' needs several hosts; start it with scripts/on-hosts");
  return {link_row(rounds, gigabits)};
}

std::vector<Row> tree_rows(int rounds) {
  return {tree_row(rounds, /*leaves=*/8), tree_row(rounds, /*leaves=*/24)};
}

std::vector<Row> memory_rows(int /*rounds*/) {
  const Context& dist = dist_init();
  std::vector<float> values(512 * floats_per_mib);
  fill_leaf(values, dist.rank());
  Row row{.work = "allreduce_sum of 512 MiB, the first time"};
  row.extra_mib =
      extra_mib_of([&] { row.ours.median = job_seconds([&] { allreduce_sum(dist, values); }); });
  check_total(values, dist.size(), row.work);
  MPI_Allreduce(MPI_IN_PLACE, &row.extra_mib, 1, MPI_DOUBLE, MPI_MAX, dist.comm());
  return {row};
}

}  // namespace distinit::bench
