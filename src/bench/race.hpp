#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace distinit::bench {

/// The median of some measurements, and the distance between their quartiles as a share of it.
struct Summary {
  double median = 0;
  double spread = 0;
};

struct Row {
  std::string work;
  /// Empty for a figure that stands alone.
  std::string peer{};
  Summary ours{};
  Summary theirs{};
  /// The median of the ratios of neighbouring runs, which drift affects least.
  double ratio = 0;
  /// The growth of the peak resident memory, where that is the point.
  double extra_mib = 0;
};

/// Does some work, and returns the seconds that count.
using Contender = std::function<double()>;

/// After a warm-up, runs both `rounds` times, taking turns to go first.
[[nodiscard]] Row race(std::string work, std::string peer, int rounds, const Contender& ours,
                       const Contender& theirs);

[[nodiscard]] double seconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// How far `work` raises this process's resident memory, at its peak.
[[nodiscard]] double extra_mib_of(const std::function<void()>& work);

/// Throws unless a benchmark's result is right.
void require(bool is_right, std::string_view work);

// The benchmarks.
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
