#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/environment.hpp"
#include "transport/host_map.hpp"

// Decides whether NCCL can connect a group's GPUs, from a report by each rank. distinit checks this
// first, since NCCL itself would hang or give an unclear error. These functions are pure.

namespace distinit::detail::device {

/// One rank's GPU and NCCL setup. All fields are empty if the rank has no GPU.
struct GpuReport {
  std::string uuid{};
  std::string pci_bus_id{};
  /// NCCL takes ranks with different values of NCCL_HOSTID for different hosts.
  std::string host_id{};
  /// Why the rank cannot load NCCL, in one line.
  std::string nccl_problem{};
  /// What must be equal on all ranks, in words: the version, then `nccl_settings`.
  std::vector<std::string> settings{};

  [[nodiscard]] std::string to_text() const;
  [[nodiscard]] static GpuReport from_text(std::string_view text);
};

/// The verdict on all ranks' reports. Each text is empty if there is no such problem.
struct GpuInventory {
  /// The ranks that have a GPU.
  std::vector<int> members;
  /// Which ranks share a GPU, which NCCL refuses.
  std::string shared_gpus;
  /// Why NCCL cannot be loaded, or would hang.
  std::string nccl_problem;
  /// Why distinit's own operations must go through the host. It may be one of the two above.
  std::string host_fallback_reason;
};

/// Adds the NAME=value lines of an nccl.conf to the variables that are not set yet, as NCCL does.
void add_nccl_conf(Environment& environment, std::string_view text);

/// One phrase for each variable that ranks must agree on, such as "NCCL_ALGO unset".
[[nodiscard]] std::vector<std::string> nccl_settings(const Environment& environment);

[[nodiscard]] GpuInventory make_inventory(std::span<const GpuReport> by_rank,
                                          const HostMap& host_map);

}  // namespace distinit::detail::device
