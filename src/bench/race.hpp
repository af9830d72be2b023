#pragma once

#include <chrono>
#include <distinit/context.hpp>
#include <functional>
#include <string>
#include <vector>

// The harness of distinit-bench. A race times distinit and a peer, such as MPI's own collective, in
// alternation, so that changes in the host's speed affect both.

namespace distinit::bench {

/// The median of some measurements, and their interquartile range divided by the median.
struct Summary {
  double median = 0;
  double spread = 0;
};

/// One line of the benchmark's table.
struct Row {
  std::string work;
  /// What distinit is compared with. It is empty if there is no comparison.
  std::string peer{};
  Summary ours{};
  Summary theirs{};
  /// The median of the ratios of neighbouring runs, which drift affects least.
  double ratio = 0;
  /// The growth of the peak resident memory, for the benchmarks that measure it.
  double extra_mib = 0;
};

/// Runs one side of a benchmark, and returns the measured seconds.
using Contender = std::function<double()>;

/// After a warm-up, runs both `rounds` times, taking turns to go first.
[[nodiscard]] Row race(std::string work, std::string peer, int rounds, const Contender& ours,
                       const Contender& theirs);

[[nodiscard]] double seconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Collective. Returns the slowest rank's mean time for one of `repeats` calls, from a common
/// start.
double job_seconds(const auto& work, int repeats = 1) {
  const MPI_Comm comm = dist_init().comm();
  MPI_Barrier(comm);
  double seconds = seconds_of([&] {
    for (int i = 0; i < repeats; ++i) work();
  });
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, comm);
  return seconds / repeats;
}

/// How far `work` raises this process's resident memory at its peak, in MiB.
[[nodiscard]] double extra_mib_of(const std::function<void()>& work);

/// Throws unless a benchmark's result is right.
void require(bool is_right, std::string_view work);

// Each of these runs one of the benchmarks that the command line can name.
[[nodiscard]] std::vector<Row> allreduce_rows(int rounds);
[[nodiscard]] std::vector<Row> link_rows(int rounds, double gigabits);
[[nodiscard]] std::vector<Row> tree_rows(int rounds);
[[nodiscard]] std::vector<Row> shard_rows(int rounds);
[[nodiscard]] std::vector<Row> group_rows(int rounds);
[[nodiscard]] std::vector<Row> memory_rows(int rounds);
[[nodiscard]] std::vector<Row> serial_rows(int rounds);
[[nodiscard]] std::vector<Row> scale_rows(int rounds);
[[nodiscard]] std::vector<Row> traffic_rows(int rounds);

/// Races two shell commands: their whole time, or the milliseconds that they print after `marker`.
[[nodiscard]] Row command_row(int rounds, const std::string& ours, const std::string& theirs,
                              const std::string& marker);

}  // namespace distinit::bench
