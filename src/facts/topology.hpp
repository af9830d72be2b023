#pragma once

#include <string_view>
#include <vector>

#include "facts/environment.hpp"
#include "facts/facts.hpp"

namespace distinit::detail {

/// This machine as hwloc sees it, or what HWLOC_XMLFILE or HWLOC_SYNTHETIC put in its place. Takes
/// tens of milliseconds, and does not start CUDA.
[[nodiscard]] Topology read_topology(const Environment& environment);

struct SavedMachine {
  Topology topology{};
  /// Its NVIDIA PCI devices, in PCI order. A UUID or size that the file lacks is made up.
  std::vector<GpuDevice> gpus{};
};

/// From the text that `lstopo FILE.xml` writes. If that is bad, `topology.problem` says so.
[[nodiscard]] SavedMachine parse_saved_machine(std::string_view xml);

}  // namespace distinit::detail
