#pragma once

#include <distinit/context.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "facts/facts.hpp"

namespace distinit::detail {

/// A device that CUDA would show under the inherited CUDA_VISIBLE_DEVICES.
struct VisibleGpu {
  /// If the device cannot be identified, `is_known` is false, and `device.uuid` holds the
  /// variable's entry, to be passed on unchanged.
  GpuDevice device;
  bool is_known = true;
  /// Its position among the visible devices.
  int ordinal = 0;
};

[[nodiscard]] inline bool is_mig_device(std::string_view uuid) { return uuid.starts_with("MIG-"); }

/// Reads the inherited variable as the CUDA driver does: the list ends at its first bad entry, and
/// a duplicate entry hides all devices.
[[nodiscard]] std::vector<VisibleGpu> visible_gpus(const GpuFacts& facts);

/// Whether CUDA is certain to enumerate the GPUs in NVML's order. By default it puts the fastest
/// card first, and it may or may not count a card that NVML fails to open.
[[nodiscard]] bool cuda_order_matches_nvml(const GpuFacts& facts);

/// Returns CUDA's ordinal for `gpu`. `seen` holds the UUIDs from `start_cuda`. A GPU that NVML
/// could not identify is found by its entry in `variable`, the value of CUDA_VISIBLE_DEVICES.
[[nodiscard]] std::optional<int> ordinal_of(const Gpu& gpu, const std::vector<std::string>& seen,
                                            const std::optional<std::string>& variable);

}  // namespace distinit::detail
