#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "facts/facts.hpp"
#include "support/environment.hpp"

namespace distinit::detail {

/// This machine as hwloc sees it, or what HWLOC_XMLFILE or HWLOC_SYNTHETIC put in its place. Takes
/// tens of milliseconds, and does not start CUDA.
[[nodiscard]] Topology read_topology(const Environment& environment);

/// The hardware threads that Linux lists as those of efficiency cores. `root` goes before every
/// path.
[[nodiscard]] std::vector<int> read_efficiency_cpus(const std::string& root = "");

struct SavedMachine {
  Topology topology{};
  /// Its NVIDIA PCI devices, in PCI order. A UUID or size that the file lacks is made up.
  std::vector<GpuDevice> gpus{};
};

/// From the text that `lstopo FILE.xml` writes. If that is bad, `topology.problem` says so.
[[nodiscard]] SavedMachine parse_saved_machine(std::string_view xml);

}  // namespace distinit::detail
