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
  /// If it is not `is_known`, its `uuid` is the inherited entry, to be passed on unchanged.
  GpuDevice device;
  bool is_known = true;
  /// Its place in the list.
  int ordinal = 0;
};

[[nodiscard]] inline bool is_mig_device(std::string_view uuid) { return uuid.starts_with("MIG-"); }

/// Reads the inherited variable as the CUDA driver does: the list ends at its first bad entry, and
/// a duplicate entry hides all devices.
[[nodiscard]] std::vector<VisibleGpu> visible_gpus(const GpuFacts& facts);

/// Whether CUDA is certain to enumerate the GPUs in NVML's order. By default it puts the fastest
/// card first, and it may or may not count a card that NVML fails to open.
[[nodiscard]] bool cuda_order_matches_nvml(const GpuFacts& facts);

/// CUDA's ordinal for `gpu`, among the UUIDs that `start_cuda` has `seen`. One that NVML could not
/// name is found by its entry in CUDA_VISIBLE_DEVICES, the `variable`.
[[nodiscard]] std::optional<int> ordinal_of(const Gpu& gpu, const std::vector<std::string>& seen,
                                            const std::optional<std::string>& variable);

}  // namespace distinit::detail
