#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Reads the `--hostfile` of `run` and `check`, and the `-H` of `run`. A host's slots are the number
// of ranks that it takes. Each function throws an input error for bad input.

namespace distinit::cli {

struct HostSlots {
  std::string name;
  std::optional<int> slots{};
  /// The most ranks that the host may get.
  std::optional<int> max_slots{};
  /// The host has `slots=auto`, which means its number of cores. Only the launcher knows that.
  bool has_auto_slots = false;
};

inline constexpr int max_job_ranks = 1'000'000;

/// The different hosts of an Open MPI, MPICH or PBS host file, in order. A host that is named
/// several times has the sum of those lines' slots, where a line without a count is one.
[[nodiscard]] std::vector<HostSlots> parse_hostfile(std::string_view text, std::string_view name);
[[nodiscard]] std::vector<HostSlots> read_hostfile(const std::string& path);

/// Such as "node0:2,node1:1".
[[nodiscard]] std::vector<HostSlots> parse_host_list(std::string_view text);

/// Throws if `slots`, the number of ranks that the host is about to get, exceeds its `max_slots`.
void require_within_max_slots(const HostSlots& host);

/// The inverse of `parse_host_list`. Every host must have a number of slots.
[[nodiscard]] std::string as_host_list(std::span<const HostSlots> hosts);

}  // namespace distinit::cli
