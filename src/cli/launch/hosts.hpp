#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// How users name hosts. Each parser throws an input error.

namespace distinit::cli {

struct HostSlots {
  std::string name;
  /// 0 if the user gave no count.
  int slots = 0;

  bool operator==(const HostSlots&) const = default;
};

inline constexpr int max_job_ranks = 1'000'000;

/// The different hosts of an Open MPI, MPICH or PBS host file, in order. A host that is named
/// several times has the sum of those lines' slots, and at least one for each.
[[nodiscard]] std::vector<HostSlots> parse_hostfile(std::string_view text, std::string_view name);
[[nodiscard]] std::vector<HostSlots> read_hostfile(const std::string& path);

/// Such as "node0:2,node1:1".
[[nodiscard]] std::vector<HostSlots> parse_host_list(std::string_view text);
[[nodiscard]] std::string as_host_list(std::span<const HostSlots> hosts);

}  // namespace distinit::cli
