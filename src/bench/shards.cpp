// Benchmarks of allgather and reduce-scatter, compared with MPI's, and of the cost of
// `Group::split`.

#include <fmt/format.h>

#include <array>
#include <distinit/distinit.hpp>

#include "bench/race.hpp"

namespace distinit::bench {
namespace {

/// The size of the whole buffer, which an allgather returns and a reduce-scatter takes.
struct ShardedSize {
  std::string_view text;
  std::size_t bytes;
  int repeats;
};

constexpr std::array sharded_sizes{ShardedSize{"4 KiB", std::size_t{4} << 10U, 300},
                                   ShardedSize{"1 MiB", std::size_t{1} << 20U, 20},
                                   ShardedSize{"64 MiB", std::size_t{64} << 20U, 1}};

/// Small whole numbers, which add exactly in any order, so that both sides can be checked.
std::vector<float> numbered(std::size_t first, std::size_t count, int factor = 1) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<float>((first + i) % 61 * factor);
  return values;
}

/// Both sides write to a `result` that has its size already.
Row sharded_row(std::string_view work, std::string peer, const ShardedSize& size, int rounds,
                std::vector<float>& result, const std::vector<float>& expected, const auto& ours,
                const auto& theirs) {
  const auto contender = [&](const auto& call) {
    return [&] {
      result.assign(expected.size(), -1);
      const double seconds = job_seconds(call, size.repeats);
      require(result == expected, work);
      return seconds;
    };
  };
  return race(fmt::format("{} of {}", work, size.text), std::move(peer), rounds, contender(ours),
              contender(theirs));
}

Row allgather_row(int rounds, const ShardedSize& size) {
  const Context& dist = dist_init();
  const std::size_t shard = size.bytes / sizeof(float) / dist.size();
  const auto count = static_cast<int>(shard);
  const std::vector<float> own = numbered(dist.rank() * shard, shard);
  std::vector<float> all;
  return sharded_row(
      "allgather", "MPI_Allgather", size, rounds, all, numbered(0, shard * dist.size()),
      [&] { allgather(dist, own, all); },
      [&] {
        MPI_Allgather(own.data(), count, MPI_FLOAT, all.data(), count, MPI_FLOAT, dist.comm());
      });
}

Row reduce_scatter_row(int rounds, const ShardedSize& size) {
  const Context& dist = dist_init();
  const std::size_t shard = size.bytes / sizeof(float) / dist.size();
  const std::vector<int> counts(dist.size(), static_cast<int>(shard));
  const std::vector<float> all = numbered(0, shard * dist.size());
  std::vector<float> own;
  return sharded_row(
      "reduce_scatter_sum", "MPI_Reduce_scatter", size, rounds, own,
      numbered(dist.rank() * shard, shard, dist.size()),
      [&] { reduce_scatter_sum(dist, all, own); },
      [&] {
        MPI_Reduce_scatter(all.data(), own.data(), counts.data(), MPI_FLOAT, MPI_SUM, dist.comm());
      });
}

}  // namespace

std::vector<Row> shard_rows(int rounds) {
  std::vector<Row> rows;
  for (const auto make_row : {allgather_row, reduce_scatter_row}) {
    for (const ShardedSize& size : sharded_sizes) rows.push_back(make_row(rounds, size));
  }
  return rows;
}

std::vector<Row> group_rows(int /*rounds*/) {
  const Context& dist = dist_init();
  const auto used_group = [&] {
    Group group = dist.split(/*color=*/0);
    barrier(group);
    barrier(group);
    return group;
  };
  const auto row_of = [&](std::string work, int repeats, const auto& each) {
    Row row{.work = std::move(work)};
    row.extra_mib = extra_mib_of([&] { row.ours.median = job_seconds(each, repeats); });
    allreduce(dist, std::span(&row.extra_mib, 1), Op::max);
    return row;
  };
  std::vector<Group> kept;
  used_group();
  return {row_of("a split and two barriers, 10000 groups dropped", 10000, used_group),
          row_of("a split and two barriers, 100 groups kept", 100,
                 [&] { kept.push_back(used_group()); })};
}

}  // namespace distinit::bench
