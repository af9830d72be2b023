#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// How users name hosts. Each parser throws an input error.

namespace distinit::cli {

struct HostSlots {
  std::string name;
  std::optional<int> slots{};
  /// The most ranks that it may get.
  std::optional<int> max_slots{};
  /// Its line says `slots=auto`, which stands for its number of cores. Only the launcher knows
  /// that.
  bool has_auto_slots = false;
};

inline constexpr int max_job_ranks = 1'000'000;

/// The different hosts of an Open MPI, MPICH or PBS host file, in order. A host that is named
/// several times has the sum of those lines' slots, where a line without a count is one.
[[nodiscard]] std::vector<HostSlots> parse_hostfile(std::string_view text, std::string_view name);
[[nodiscard]] std::vector<HostSlots> read_hostfile(const std::string& path);

/// Such as "node0:2,node1:1".
[[nodiscard]] std::vector<HostSlots> parse_host_list(std::string_view text);

/// For hosts that all have a count.
[[nodiscard]] std::string as_host_list(std::span<const HostSlots> hosts);

}  // namespace distinit::cli
