#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/environment.hpp"
#include "transport/host_map.hpp"

// Whether NCCL can join a group's GPUs, settled before NCCL is asked.

namespace distinit::detail::device {

/// What a rank says of itself. All is empty if it has no GPU.
struct GpuReport {
  std::string uuid{};
  std::string pci_bus_id{};
  /// NCCL takes ranks with different values of NCCL_HOSTID for different hosts.
  std::string host_id{};
  /// Why it cannot load NCCL, in one line.
  std::string nccl_problem{};
  /// What all ranks must have alike, in words: the version, then `nccl_settings`.
  std::vector<std::string> settings{};

  [[nodiscard]] std::string to_text() const;
  [[nodiscard]] static GpuReport from_text(std::string_view text);
};

struct GpuInventory {
  /// The ranks that have a GPU.
  std::vector<int> members;
  /// Why NCCL would refuse, or else is missing or would hang; empty if all is well.
  std::string shared_gpus;
  std::string nccl_problem;
  /// Why data cannot travel by NCCL; empty if it can.
  std::string host_fallback_reason;
};

/// Adds the NAME=value lines of an nccl.conf to the variables that are not set yet, as NCCL does.
void add_nccl_conf(Environment& environment, std::string_view text);

/// One phrase for each variable that ranks must agree on, such as "NCCL_ALGO unset".
[[nodiscard]] std::vector<std::string> nccl_settings(const Environment& environment);

[[nodiscard]] GpuInventory make_inventory(std::span<const GpuReport> by_rank,
                                          const HostMap& host_map);

}  // namespace distinit::detail::device
