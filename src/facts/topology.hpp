#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "facts/facts.hpp"
#include "support/environment.hpp"

namespace distinit::detail {

/// Reads this machine's layout with hwloc, or the one that HWLOC_XMLFILE or HWLOC_SYNTHETIC
/// describes. It takes tens of milliseconds, and does not start CUDA.
[[nodiscard]] Topology read_topology(const Environment& environment);

/// Returns the hardware threads of the efficiency cores. Tests pass a `root` to prefix every path.
[[nodiscard]] std::vector<int> read_efficiency_cpus(const std::string& root = "");

/// A machine that is described by a file, for `distinit plan`.
struct SavedMachine {
  Topology topology{};
  /// Its NVIDIA PCI devices, in PCI order. A UUID or size that the file lacks is made up.
  std::vector<GpuDevice> gpus{};
};

/// Parses the output of `lstopo FILE.xml`. If that is invalid, `topology.problem` says so.
[[nodiscard]] SavedMachine parse_saved_machine(std::string_view xml);

}  // namespace distinit::detail
